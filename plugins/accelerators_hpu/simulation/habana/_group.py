"""The `hccl` backend: torch/distributed/hccl/process_group_hccl_base.cpp and backend/helpers/collective_utils.cpp."""

from __future__ import annotations

import os

import torch

from accelerators.simulation.eager import StrictProcessGroup
from accelerators_hpu.simulation.habana._native import LAZY, MACHINE

_CAST = (torch.bool, torch.uint8, torch.int8, torch.int32, torch.int64, torch.float64)
_LAZY_COLLECTIVES = LAZY and os.environ.get("PT_HPU_ENABLE_LAZY_COLLECTIVES", "").lower() in ("1", "true")


class HcclGroup(StrictProcessGroup):
    backend_name = "hccl"
    device_type = "hpu"
    # The bridge passes PRODUCT on, and the collective library rejects it.
    reduce_ops = ("SUM", "MIN", "MAX", "AVG") if MACHINE.recent else ("SUM", "MIN", "MAX")
    through_float32 = _CAST if MACHINE.recent else (*_CAST, torch.float16)
    irreducible = (torch.int16,)
    missing = ("scatter",) if _LAZY_COLLECTIVES else ()  # process_group_lazy_hccl.cpp

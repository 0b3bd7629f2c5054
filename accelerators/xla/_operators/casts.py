"""Changing a tensor's dtype."""

from __future__ import annotations

from typing import Any

import torch
import torch_xla
from torch import Tensor

from accelerators.errors import DTypeError
from accelerators.xla._operators.copies import refuse_lost_writes
from accelerators.xla._operators.generic import Stock
from accelerators.xla._operators.reads import read_if_mistaken

_NARROW_INTEGERS = (torch.int32, torch.int16, torch.int8, torch.uint8)


def to_copy(stock: Stock, values: Tensor, **options: Any) -> Any:
    """An int32 tensor plus an int64 scalar is int32 to torch and int64 to XLA, and torch_xla cannot cast from that."""
    dtype = options.get("dtype") or values.dtype
    if dtype == torch.complex32:
        raise DTypeError("torch_xla has no complex32. Use complex64.")
    if (options.get("device") or values.device).type == "cpu":
        refuse_lost_writes(forget=False)
        if read := read_if_mistaken([values]):
            return torch.ops.aten._to_copy(read[0], **options)
    is_integer_cast = values.dtype in _NARROW_INTEGERS and dtype != values.dtype and values.device.type == "xla"
    if is_integer_cast and "XLA Shape: s64" in torch_xla._XLAC._get_xla_tensor_debug_info(values):
        values = values + values.new_zeros(values.shape, dtype=torch.int64)
    return stock(values, **options)

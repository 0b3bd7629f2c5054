"""Stands in for `habana_frameworks.torch.core`, after torch/core/__init__.py and step_closure.py.

Operators run at once even in lazy mode, so a step mark shows only in the closures that it runs.
"""

import importlib
import os
from collections.abc import Callable, Sequence
from typing import Any

from accelerators_hpu.simulation.habana import _native, _op_lists, _overwrites

_step_closures: list[tuple[Callable[..., Any], Sequence[Any]]] = []


def add_step_closure(closure: Callable[..., Any], args: Sequence[Any] = ()) -> None:
    if _native.LAZY:
        _step_closures.append((closure, args))


def mark_step(device_str: str = "", sync: bool = False) -> None:
    due, _step_closures[:] = list(_step_closures), []
    for closure, args in due:
        closure(*args)


hpu = importlib.import_module("habana_frameworks.torch.hpu")
_native.device.register(
    hpu,
    lower_precision_ops=_op_lists.lower_precision(),
    float32_ops=_op_lists.float32(),
    first_argument_ops=_op_lists.NORMS,
)
_overwrites.install()
if _native.LAZY:
    # weight_sharing.py: a lazy tensor cannot replace a parameter's data, so moving a module makes new parameters.
    # Unless that is switched off, the vendor then ties them again and points the old ones at them.
    _native.device.keeps_parameters = all(
        os.environ.get(name, "1").upper() in ("1", "ON", "TRUE", "Y", "YES")
        for name in ("PT_HPU_WEIGHT_SHARING", "EXPERIMENTAL_WEIGHT_SHARING")
    )
else:
    _native.device.add_compile_backend("hpu_backend", hpu.metrics._count_compilation)
os.environ.setdefault("HABANA_PROFILE", "profile_api_light")

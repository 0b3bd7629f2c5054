"""Autocast for the device type, from lists of operator names."""

from __future__ import annotations

import functools
from collections.abc import Collection, Iterable
from typing import Any

import torch

from accelerators.simulation.eager import _internals

LOWER_PRECISION_OPS = (
    *("linear", "matmul", "mm", "bmm", "addmm", "baddbmm", "einsum", "scaled_dot_product_attention"),
    *("conv1d", "conv2d", "conv3d", "conv_transpose1d", "conv_transpose2d", "conv_transpose3d"),
)
FLOAT32_OPS = ("softmax", "log_softmax", "layer_norm", "group_norm", "cross_entropy_loss", "nll_loss", "mse_loss")


def install(
    device_type: str, lower_precision_ops: Iterable[str], float32_ops: Iterable[str], first_only: Collection[str]
) -> None:
    dtypes = dict.fromkeys(float32_ops, torch.float32) | dict.fromkeys(lower_precision_ops)
    for name, dtype in dtypes.items():
        for overload in _internals.overloads(name):
            kernel = functools.partial(_run, device_type, overload, dtype, dtype is None and name in first_only)
            _internals.implement(overload, kernel, "AutocastPrivateUse1")


def _run(device_type: str, name: str, dtype: torch.dtype | None, first_only: bool, /, *args: Any, **kwargs: Any) -> Any:
    def cast(value: Any) -> Any:
        if isinstance(value, list | tuple):
            return [cast(item) for item in value]
        if not isinstance(value, torch.Tensor) or value.device.type != device_type:
            return value
        eligible = value.is_floating_point() and value.dtype is not torch.float64
        return value.to(dtype or torch.get_autocast_dtype(device_type)) if eligible else value

    op = _internals.operator(name)
    with _internals.without_autocast("AutocastPrivateUse1"):
        if _internals.written_arguments(op):  # The result would land in a copy.
            return op(*args, **kwargs)
        if first_only:
            return op(cast(args[0]), *args[1:], **kwargs)
        return op(*map(cast, args), **{key: cast(value) for key, value in kwargs.items()})

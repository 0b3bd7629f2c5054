"""Integer arithmetic, which torch_xla takes through float32 or leaves in too narrow a dtype."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch_xla.core import xla_op_registry

from accelerators.xla._operators.generic import Stock

# No operator of torch's reaches XLA's own division of integers, which rounds towards zero.
_truncating = xla_op_registry.register("IntegerDivision", lambda a, b: a / b.cast(a.shape().dtype))


def divide(stock: Stock, values: Any, other: Any, *, rounding_mode: str | None = None) -> Any:
    """Either operand may be a Python number, or a CPU tensor without dimensions."""
    dtype = torch.result_type(values, other)
    device = next(each.device for each in (values, other) if isinstance(each, Tensor) and not each.is_cpu)
    values, other = (_on(device, dtype, each) for each in (values, other))
    if rounding_mode is None or not _is_integer(dtype):
        return stock(values, other, rounding_mode=rounding_mode)
    values, other = torch.broadcast_tensors(values, other)
    # The `where` hides a divisor that is a power, since XLA would multiply by its inverse, which is 0.
    quotient = _truncating(values, torch.where(other == 0, 1, other)).to(dtype)
    if rounding_mode == "trunc":
        return quotient
    return quotient - ((quotient * other != values) & ((values < 0) != (other < 0))).to(dtype)


def _on(device: torch.device, dtype: torch.dtype, operand: Any) -> Tensor:
    if isinstance(operand, Tensor) and operand.device == device:
        return operand.to(dtype)
    return torch.full((), operand.item() if isinstance(operand, Tensor) else operand, dtype=dtype, device=device)


def floor_divide(stock: Stock, values: Any, other: Any) -> Any:
    return torch.div(values, other, rounding_mode="floor")


def shift_right(stock: Stock, values: Tensor, bits: Any) -> Any:
    """In two halves, since 2 to the power of the widest shift does not fit the dtype."""
    if not _is_integer(values.dtype):
        return stock(values, bits)
    most = torch.iinfo(torch.result_type(values, bits)).bits
    bits = torch.where(bits < 0, most, bits).clamp(max=most) if isinstance(bits, Tensor) else min(bits % 2**63, most)
    return values // 2 ** (bits // 2) // 2 ** (bits - bits // 2)


def accumulate(stock: Stock, values: Tensor, dim: int, *, dtype: torch.dtype | None = None) -> Any:
    """`cumsum` and `cumprod`. torch widens masks and integers to int64, and adds half precision up in float32."""
    dtype = dtype or (torch.int64 if _is_integer(values.dtype) or values.dtype is torch.bool else values.dtype)
    if dtype in (torch.bfloat16, torch.float16):
        return stock(values.to(dtype).float(), dim).to(dtype)
    return stock(values.to(dtype), dim)


def with_promoted_input(stock: Stock, values: Tensor, *numbers: Any) -> Any:
    """For an operator with numbers as operands, which torch_xla casts to the tensor's dtype."""
    for number in numbers:
        if number is not None and torch.result_type(values, number) != values.dtype:
            values = values.to(torch.result_type(values, number))
    return stock(values, *numbers)


def as_floats(stock: Stock, values: Tensor, *args: Any) -> Any:
    """For a function of real numbers, to which torch_xla would hand integers or a mask as they are."""
    is_exact = not (values.is_floating_point() or values.is_complex())
    return stock(values.to(torch.get_default_dtype()) if is_exact else values, *args)


def _is_integer(dtype: torch.dtype) -> bool:
    return not (dtype.is_floating_point or dtype.is_complex or dtype is torch.bool)

"""Exact integer arithmetic on a backend that is exact only for small numbers.

An integer is cut into limbs so narrow that their sum over all ranks still fits. These are pure functions of tensors,
with no read to the host, so on a lazy device they stay in the graph.
"""

from __future__ import annotations

import torch


def limb_width(exact_bits: int, world_size: int) -> int:
    """The widest limb of which `world_size` add up to less than `2**exact_bits`."""
    return min(32, exact_bits - (world_size - 1).bit_length())


def split(values: torch.Tensor, bits: int, width: int, *, signed: bool = True) -> torch.Tensor:
    """The limbs of `bits`-bit integers as rows, lowest first. Only the last row carries a sign."""
    rows = []
    # One small shift at a time: a device that stores int64 in 32 bits has no defined shift by more.
    for _ in range((bits - 1) // width):
        low, values = _cut(values, width)
        rows.append(low)
        bits -= width
    return torch.stack([*rows, values if signed else values & (2**bits - 1)])


def carry(sums: torch.Tensor, width: int) -> list[torch.Tensor]:
    """The digits of the total, highest first, which is the only one that can be negative or wider than a limb."""
    digits, excess = [], sums[0]
    for row in range(1, len(sums)):
        low, high = _cut(excess, width)
        digits.append(low)
        excess = sums[row] + high
    return [excess, *reversed(digits)]


def join(digits: list[torch.Tensor], width: int) -> torch.Tensor:
    """The number that the digits spell. It wraps in their dtype, as torch's sum does."""
    total = digits[0]
    for digit in digits[1:]:
        total = (total << width) | digit
    return total


def join_as_float(digits: list[torch.Tensor], width: int, dtype: torch.dtype) -> torch.Tensor:
    """The number that the digits spell, rounded but never wrapped. Highest first, so that nothing cancels late."""
    total = digits[0].to(dtype)
    for digit in digits[1:]:
        total = total * float(2**width) + digit.to(dtype)
    return total


def extreme(gathered: torch.Tensor, op: str, width: int) -> list[torch.Tensor]:
    """The digits of the least or greatest number, given limbs in floats with shape (ranks, limbs, numbers)."""
    sign = 1.0 if op == "max" else -1.0
    behind = torch.zeros_like(gathered[:, 0], dtype=torch.bool)
    digits = []
    for row in reversed(range(gathered.shape[1])):
        candidates = (gathered[:, row] * sign).masked_fill(behind, -float(2 ** (width + 1)))
        best = candidates.amax(0)
        behind = candidates < best
        digits.append(best * sign)
    return digits


def _cut(values: torch.Tensor, width: int) -> tuple[torch.Tensor, torch.Tensor]:
    """The low bits and the rest. torch_xla shifts by dividing, which rounds the other way unless nothing is left."""
    low = values & (2**width - 1)
    return low, (values - low) >> width

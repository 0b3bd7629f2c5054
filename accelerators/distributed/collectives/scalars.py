"""Reducing Python numbers: floats in float64, and ints exactly, whatever their size."""

from __future__ import annotations

import math

import torch

from accelerators.distributed.collectives import objects
from accelerators.distributed.transport.communicator import Communicator

Number = bool | int | float

_HUGE = 2.0**32
_LIMB_BITS = 32


def encode(numbers: list[Number], op: str, world_size: int) -> torch.Tensor:
    """Three float64 slots per number, to be added or to have their maximum taken.

    The first holds the value. The others flag floats and ints, since one rank's `loss = 0` may be added to another's
    `loss = 0.5`.
    """
    sign = -1.0 if op == "min" else 1.0
    slots: list[float] = []
    for number in numbers:
        if isinstance(number, float):
            slots += (0.0, math.inf, 0.0) if math.isnan(number) else (sign * number, 1.0, 0.0)
        elif abs(number) * world_size <= 2**53:
            slots += (sign * number, 0.0, float(not isinstance(number, bool)))
        else:
            slots += (sign * _as_float(number), 0.0, _HUGE)
    return torch.tensor(slots, dtype=torch.float64, device="cpu")


def backend_op(op: str) -> str:
    return "sum" if op in ("sum", "mean") else "max"


def decode(communicator: Communicator, numbers: list[Number], reduced: torch.Tensor, op: str) -> list[Number]:
    """The results. Ints too large for a float64 cost further collectives, which every rank sees the need for."""
    results: list[Number] = []
    huge = []
    for index, (value, floats, ints) in enumerate(reduced.view(-1, 3).tolist()):
        value = -value if op == "min" else value
        if floats:
            results.append(math.nan if floats == math.inf else value)
        else:
            results.append(int(value) if 0 < ints < _HUGE or (not ints and backend_op(op) == "sum") else bool(value))
            huge += [index] * (ints >= _HUGE)
    if huge:
        for index, exact in zip(
            huge, _reduce_huge(communicator, [int(numbers[index]) for index in huge], op), strict=True
        ):
            results[index] = exact
    return [_divided(total, communicator.size) for total in results] if op == "mean" else results


def _as_float(number: int) -> float:
    return _divided(number, 1)


def _divided(total: Number, count: int) -> float:
    try:
        return total / count
    except OverflowError:
        return math.inf if total > 0 else -math.inf


def _reduce_huge(communicator: Communicator, numbers: list[int], op: str) -> list[int]:
    if backend_op(op) == "max":
        pick = min if op == "min" else max
        return [pick(column) for column in zip(*objects.gather(communicator, numbers), strict=True)]
    bits = torch.tensor([max(number.bit_length() for number in numbers)], device="cpu")
    longest = int(communicator.reduce(bits, "max"))
    shifts = range(0, longest, _LIMB_BITS)
    rows = [[(abs(n) >> shift) % 2**_LIMB_BITS * (-1 if n < 0 else 1) for shift in shifts] for n in numbers]
    sums = communicator.reduce(torch.tensor(rows, device="cpu").flatten(), "sum").view(len(numbers), -1).tolist()
    return [sum(limb << shift for limb, shift in zip(row, shifts, strict=True)) for row in sums]

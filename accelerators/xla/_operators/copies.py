"""Refusing a write to a result that torch promises as a view, where torch_xla can only give a copy."""

from __future__ import annotations

from torch import Tensor

from accelerators.errors import UnsupportedError

_watched: list[tuple[Tensor, str]] = []


def watched(copy: Tensor, operator: str) -> Tensor:
    """Return the copy. Its own views share its version counter, which shows a write to any of them."""
    if not copy.is_inference():
        _watched.append((copy, operator))
    return copy


def refuse_lost_writes(*, forget: bool) -> None:
    """Call this before values leave the device."""
    lost = [operator for copy, operator in _watched if copy._version]
    if forget or lost:
        _watched.clear()
    if lost:
        raise UnsupportedError(
            f"The program wrote in place to the result of {lost[0]}, which on this stack is a copy, so the original "
            "tensor did not change. Compute a new tensor instead. Keep a complex parameter as a real one with a last "
            "dimension of 2, and call view_as_complex in the forward pass."
        )

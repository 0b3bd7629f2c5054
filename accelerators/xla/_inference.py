"""`torch.inference_mode`, in which torch_xla cannot take a view of a weight, so that even a linear layer fails."""

from __future__ import annotations

import functools
from typing import Any

import torch


@functools.cache
def support_inference_mode() -> None:
    """Make it `no_grad`, which gives the same results and allows more. A compiled graph gains nothing from the rest."""
    stock = torch.inference_mode.__enter__

    @functools.wraps(stock)
    def enter(self: Any) -> None:
        if not self.mode:
            return stock(self)
        self._inference_mode_context = torch.no_grad()
        return self._inference_mode_context.__enter__()  # type: ignore[no-any-return]

    torch.inference_mode.__enter__ = enter  # type: ignore[method-assign]

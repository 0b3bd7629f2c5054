"""Running a model from code that uses `torch.inference_mode`, in which some lazy devices cannot slice a weight."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch


@contextmanager
def no_grad_for_inference_mode(model: torch.nn.Module) -> Iterator[None]:
    """Within the block, a call of the model in that mode runs under `no_grad` instead."""
    modes = ExitStack()

    def enter(*_: object) -> None:
        if torch.is_inference_mode_enabled():
            modes.enter_context(torch.inference_mode(False))
            modes.enter_context(torch.no_grad())

    with (
        model.register_forward_pre_hook(enter),
        model.register_forward_hook(lambda *_: modes.close(), always_call=True),
    ):
        yield

"""Accelerate's optimizer wrapper, stepping through the device."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import nullcontext
from typing import Any

import torch
from accelerate.optimizer import AcceleratedOptimizer

from accelerators import CollectiveError, is_sharded
from accelerators.integrations._huggingface import models, syncing
from accelerators.integrations._huggingface.state import current_group


class DeviceOptimizer(AcceleratedOptimizer):  # type: ignore[misc]
    """Checks at its first update that all ranks have the same gradients, where they hold whole parameters.

    A wrapper checks its own parameters at every step. This covers a model that was never prepared, and so has none.
    """

    def __init__(self, optimizer: torch.optim.Optimizer, scaler: torch.amp.GradScaler | None) -> None:
        super().__init__(optimizer, device_placement=False, scaler=scaler)
        self._verified = current_group().world_size == 1
        self._skipped = False

    @property
    def step_was_skipped(self) -> bool:
        return self._skipped

    def step(self, closure: Callable[[], Any] | None = None) -> None:
        if not self.gradient_state.sync_gradients:
            return
        # Read only after the update, so that a lazy device runs one graph for both.
        norms = None if self._verified or closure else self._gradient_norms()
        scale = self.scaler.get_scale() if self.scaler else None
        steps = []
        with self.optimizer.register_step_post_hook(lambda *_: steps.append(True)) if self.scaler else nullcontext():
            self._update(closure)
        # A fused optimizer is stepped even on overflow, and an earlier optimizer may already have lowered the scale.
        self._skipped = scale is not None and (not steps or self.scaler.get_scale() < scale)
        if not self._verified and not self._skipped:
            if not models.any_keeps_gradients_local() and not syncing.is_joining():
                _require_shared(self._gradient_norms() if norms is None else norms)
            self._verified = True

    def _update(self, closure: Callable[[], Any] | None) -> None:
        device = current_group().device
        if not models.any_keeps_gradients_local():
            device.step(self.optimizer, closure, scaler=self.scaler)
            return
        # Local SGD means the ranks' weights to drift apart, which `step` refuses.
        if self.scaler:
            self.scaler.step(self.optimizer, *filter(None, [closure]))
            self.scaler.update()
        else:
            self.optimizer.step(closure)
        device.mark_step()

    def _gradient_norms(self) -> list[torch.Tensor]:
        return [torch.linalg.vector_norm(gradient, dtype=_wide(gradient)) for gradient in self._gradients()]

    def _gradients(self) -> Iterator[torch.Tensor]:
        for group in self.param_groups:
            for parameter in group["params"]:
                if (gradient := parameter.grad) is not None and not is_sharded(parameter):
                    yield (gradient.coalesce().values() if gradient.is_sparse else gradient).detach()


def _wide(gradient: torch.Tensor) -> torch.dtype:
    return torch.promote_types(gradient.dtype, torch.float32)


def _require_shared(norms: list[torch.Tensor]) -> None:
    group = current_group()
    own = torch.tensor([norm.item() for norm in norms], device="cpu")
    first = group.broadcast_object(own)
    alike = group.all_gather_object(own.shape == first.shape and own.allclose(first, rtol=1e-4, equal_nan=True))
    if not all(alike) and not group.device.dry_run:
        raise CollectiveError(
            f"Rank {alike.index(False)} updated its weights with other gradients than rank 0, so each rank would train "
            "a model of its own. Pass the model to prepare(). An optimizer whose "
            "parameters are meant to differ between ranks must be left unprepared."
        )

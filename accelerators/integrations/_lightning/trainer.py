"""The parts of the Trainer that bypass the strategy, and assume a device that Lightning knows."""

from __future__ import annotations

import functools
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.trainer import setup
from lightning.pytorch.utilities.exceptions import SIGTERMException
from torchmetrics import Metric

from accelerators import Device
from accelerators.integrations._lightning.strategy import SharedStrategy


def replace_device_report() -> None:
    """Lightning's own report probes each device that it knows, and one probe asks a cloud's metadata server."""
    original = setup._log_device_info

    @functools.wraps(original)
    def log_device_info(trainer: Trainer) -> None:
        if isinstance(trainer.strategy, SharedStrategy):
            trainer.strategy._announce()
        else:
            original(trainer)

    setup._log_device_info = log_device_info


def adapt_trainer(trainer: Trainer, device: Device) -> None:
    for loop in (trainer.validate_loop, trainer.test_loop, trainer.predict_loop):
        loop.inference_mode = False  # Lazy tensors and some backends need the version counters that it drops.
    # Lightning broadcasts an int64 on the device before each batch and waits for it, which stalls a lazy device.
    termination = _Termination(trainer)
    trainer.fit_loop.epoch_loop._broadcast_sigterm_tensor = termination.stop_if_signalled  # type: ignore[method-assign]
    trainer._signal_connector._sigterm_notifier_fn = termination.note  # type: ignore[method-assign,assignment]
    if trainer.world_size == 1:
        trainer._accelerator_connector.use_distributed_sampler = False  # It would reorder the user's batches.
    if device.dry_run:
        for callback in trainer.checkpoint_callbacks:
            if isinstance(callback, ModelCheckpoint) and callback.save_last == "link":
                callback.save_last = True  # The link would replace a real one, and point to no file.


def route_metrics(module: torch.nn.Module, device: Device) -> list[Metric]:
    """Let torchmetrics gather through the group: it sends int64 straight to the backend. Returns those changed."""
    metrics = [
        each
        for each in module.modules()
        if isinstance(each, Metric) and each.dist_sync_fn is None and each.process_group is None
    ]
    for metric in metrics:
        metric.dist_sync_fn = functools.partial(_gather_state, device)
    return metrics


def _gather_state(device: Device, state: torch.Tensor, group: Any = None) -> list[torch.Tensor]:
    # As objects, since ranks may hold states of different shapes.
    return [each.to(state.device) for each in device.init_process_group().all_gather_object(state.detach().cpu())]


class _Termination:
    """Stops all ranks before the same batch when any of them gets SIGTERM, by agreeing between hosts."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self._signalled = False

    def note(self, signal_number: int, frame: object) -> None:
        trainer = self._trainer
        if not self._signalled and trainer.strategy.launcher is not None:
            trainer.strategy.launcher.kill(signal_number)
        self._signalled = True
        # The Trainer acts on its own flag without telling the other ranks.
        trainer._signal_connector.received_sigterm = not trainer.training or trainer.world_size == 1

    def stop_if_signalled(self) -> None:
        if self._trainer.strategy.reduce_boolean_decision(self._signalled, all=False):
            self._trainer._signal_connector.received_sigterm = True
            raise SIGTERMException

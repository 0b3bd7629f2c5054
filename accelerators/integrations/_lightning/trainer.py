"""The parts of the Trainer that bypass the strategy, and assume a device that Lightning knows."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from accelerators import Device, UnsupportedError
from accelerators.upstream import installed

from . import collectives
from .connector import extend_connector
from .strategy import SharedStrategy
from .upstream import DISTRIBUTION, pl


def extend_trainer(strategy_class: type[SharedStrategy]) -> None:
    """A Trainer with any other strategy behaves as before."""
    connectors = pl.trainer.connectors  # type: ignore[attr-defined]
    connector_class = connectors.accelerator_connector._AcceleratorConnector
    extend_connector(connector_class, pl.strategies.StrategyRegistry, strategy_class)
    stock_is_distributed, stock_report = connector_class.is_distributed.fget, pl.trainer.setup._log_device_info
    stock_location = pl.core.saving._default_map_location

    @functools.wraps(stock_is_distributed)
    def is_distributed(connector: Any) -> Any:
        # Lightning takes any DDPStrategy for several ranks: it would reorder batches, and refuse to tune their size.
        is_ours = isinstance(connector.strategy, SharedStrategy)
        return connector.strategy.world_size > 1 if is_ours else stock_is_distributed(connector)

    @functools.wraps(stock_report)
    def report(trainer: pl.Trainer) -> None:
        # Lightning's own report probes each device that it knows, and one probe asks a cloud's metadata server.
        trainer.strategy._announce() if isinstance(trainer.strategy, SharedStrategy) else stock_report(trainer)

    @functools.wraps(stock_location)
    def map_location(storage: Any, location: Any) -> Any:
        # The default of load_from_checkpoint. Gaudi's lazy mode replaces torch.load with a version that passes a CPU
        # tensor and its device in place of a storage and a name, and needs a tensor back.
        return storage if isinstance(storage, torch.Tensor) else stock_location(storage, location)

    connector_class.is_distributed, pl.trainer.setup._log_device_info = property(is_distributed), report
    pl.core.saving._default_map_location = map_location
    _extend_module()


def _extend_module() -> None:
    """Two methods of a LightningModule would move data with no range check."""
    hooks: Any = pl.core.hooks.DataHooks
    module_class: Any = pl.LightningModule
    stock_transfer, stock_gather = hooks.transfer_batch_to_device, module_class.all_gather

    # Without functools.wraps, which would make Lightning take it for the user's override.
    def transfer_batch_to_device(self: Any, batch: Any, device: torch.device, dataloader_idx: int) -> Any:
        if (strategy := _our_strategy(self)) and device == strategy.root_device:
            batch = strategy._device.to(batch, non_blocking=True)
        return stock_transfer(self, batch, device, dataloader_idx)

    @functools.wraps(stock_gather)
    def all_gather(self: Any, data: Any, group: Any = None, sync_grads: bool = False) -> Any:
        if (strategy := _our_strategy(self)) is None:
            return stock_gather(self, data, group, sync_grads)
        gather = functools.partial(strategy.all_gather, group=group, sync_grads=sync_grads)
        return collectives.on_each_tensor(strategy._device, self.device, data, gather)

    hooks.transfer_batch_to_device, module_class.all_gather = transfer_batch_to_device, all_gather


def _our_strategy(owner: Any) -> SharedStrategy | None:
    """That of a module's or a data module's Trainer."""
    try:
        strategy = owner.trainer.strategy
    except (AttributeError, RuntimeError):  # It has no Trainer.
        return None
    return strategy if isinstance(strategy, SharedStrategy) else None


def adapt_trainer(trainer: pl.Trainer, device: Device, *, sharded: bool) -> None:
    for loop in (trainer.validate_loop, trainer.test_loop, trainer.predict_loop):
        loop.inference_mode = False  # Lazy tensors and some backends need the version counters that it drops.
    if trainer.world_size > 1:
        _Termination(trainer).install(defer_requeue=sharded)
        vars(trainer._data_connector)["_resolve_sampler"] = functools.partial(_resolve_sampler, trainer)
    if device.dry_run:
        for callback in trainer.checkpoint_callbacks:
            if isinstance(callback, pl.callbacks.ModelCheckpoint) and callback.save_last == "link":
                callback.save_last = True  # The link would replace a real one, and point to no file.


def _resolve_sampler(trainer: Any, dataloader: Any, *args: Any, **kwargs: Any) -> Any:
    connector = trainer._data_connector
    if connector._requires_distributed_sampler(dataloader):
        trainer.strategy._require_same_data(dataloader)
    return type(connector)._resolve_sampler(connector, dataloader, *args, **kwargs)


def refuse_weight_averaging(trainer: Any) -> None:
    """Lightning refuses these only for its own sharded strategies."""
    averaging = (pl.callbacks.StochasticWeightAveraging, getattr(pl.callbacks, "WeightAveraging", ()))
    for callback in trainer.callbacks:
        if isinstance(callback, averaging):
            raise UnsupportedError(
                f"{type(callback).__name__} averages into a whole copy of the model, which a rank's shards do not fit. "
                "Remove it and average the checkpoints afterwards, or train without shard."
            )


class _Termination:
    """Stops all ranks before the same batch when any of them gets SIGTERM, by agreeing between hosts.

    Lightning broadcasts an int64 on the device before each batch and waits for it, which stalls a lazy device. Before
    2.5.2, it lets the signalled rank leave alone.
    """

    _requeue_signal = 0

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._signalled = False

    def install(self, *, defer_requeue: bool) -> None:
        signals, loop = self._trainer._signal_connector, self._trainer.fit_loop.epoch_loop
        signals._sigterm_notifier_fn = self.note
        if defer_requeue:
            # Lightning saves inside the handler. Shards cannot be gathered there, in the middle of a step.
            signals._slurm_sigusr_handler_fn = self.note_requeue
        if installed(DISTRIBUTION, since="2.5.2"):
            loop._broadcast_sigterm_tensor = self.stop_if_signalled
        else:
            loop.advance = functools.partial(self._then, functools.partial(type(loop).advance, loop))

    def note(self, signal_number: int, frame: object) -> None:
        trainer = self._trainer
        if not self._signalled and trainer.strategy.launcher is not None:
            trainer.strategy.launcher.kill(signal_number)
        self._signalled = True
        # The Trainer acts on its own flag without telling the other ranks.
        trainer._signal_connector.received_sigterm = not trainer.training

    def note_requeue(self, signal_number: int, frame: object) -> None:
        self._requeue_signal = signal_number

    def stop_if_signalled(self) -> None:
        signals, group = self._trainer._signal_connector, self._trainer.strategy._job.group
        if not group.all_reduce(int(self._signalled or self._requeue_signal), "max"):
            return
        if number := group.all_reduce(int(self._requeue_signal), "max"):
            self._requeue_signal = 0
            type(signals)._slurm_sigusr_handler_fn(signals, number, None)
        if group.all_reduce(int(self._signalled), "max"):
            signals.received_sigterm = True
            raise pl.utilities.exceptions.SIGTERMException

    def _then(self, advance: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        self.stop_if_signalled()
        advance(*args, **kwargs)

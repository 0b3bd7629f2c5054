"""Lightning's Trainer on any registered device: `Trainer(strategy=DeviceStrategy())`."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

from accelerators.integrations._extras import needs_extra

with needs_extra("lightning"):
    from lightning.fabric.plugins import CheckpointIO
    from lightning.fabric.utilities.optimizer import _optimizers_to_device
    from lightning.fabric.utilities.seed import reset_seed
    from lightning.pytorch import LightningModule, Trainer
    from lightning.pytorch.plugins.io.wrapper import _WrappingCheckpointIO
    from lightning.pytorch.strategies import DDPStrategy
    from lightning.pytorch.trainer.connectors.accelerator_connector import _AcceleratorConnector
    from lightning.pytorch.trainer.states import TrainerFn
    from lightning.pytorch.utilities.model_helpers import is_overridden

import torch

from accelerators.integrations._lightning import checkpoints, collectives, modules
from accelerators.integrations._lightning.connector import extend_connector
from accelerators.integrations._lightning.precision import TrainerMixedPrecision, steps_plainly
from accelerators.integrations._lightning.strategy import SharedStrategy
from accelerators.integrations._lightning.trainer import adapt_trainer, replace_device_report, route_metrics

__all__ = ["DeviceStrategy"]


class DeviceStrategy(SharedStrategy, DDPStrategy):
    """Runs a Trainer on the named device, or on the one that `get_device()` chooses, with one rank or many.

    `timeout` and `join_timeout` go to `Device.init_process_group`, and other options to `Device.data_parallel`.
    """

    _routed_metrics: tuple[Any, ...] = ()

    @property
    def checkpoint_io(self) -> CheckpointIO:
        if self._checkpoint_io is None:
            self._checkpoint_io = checkpoints.DeviceCheckpointIO(self._device)
        elif isinstance(self._checkpoint_io, _WrappingCheckpointIO):
            self._checkpoint_io.checkpoint_io = checkpoints.DeviceCheckpointIO(self._device)  # Ignored if it has one.
        return self._checkpoint_io

    @checkpoint_io.setter
    def checkpoint_io(self, io: CheckpointIO) -> None:
        self._checkpoint_io = io

    def setup_environment(self) -> None:
        super().setup_environment()
        if self.world_size > 1:
            reset_seed()  # Only now, since seeding starts some runtimes.
            self._follow_seed()
        adapt_trainer(self._module.trainer, self._device)

    def setup(self, trainer: Trainer) -> None:
        fitting, group = trainer.state.fn == TrainerFn.FITTING, self._job.group
        if fitting and group and self._layer_sync:
            self.model = self._layer_sync.apply(self._module)
        self.precision_plugin.convert_module(self._module)
        if group and not fitting:
            modules.copy_from_first_rank(self._module, group)
        self.model_to_device()
        if group:
            self._routed_metrics = tuple(route_metrics(self._module, self._device))
        if fitting:
            self.model = self._replicate(self._module)
            self.setup_optimizers(trainer)
        self.setup_precision_plugin()
        if fitting:
            _optimizers_to_device(self.optimizers, self.root_device)
        self._device.mark_step()

    def model_to_device(self) -> None:
        self._device.to(self._module)

    def batch_to_device(self, batch: Any, device: torch.device | None = None, dataloader_idx: int = 0) -> Any:
        module = self.lightning_module
        owners = [module, getattr(module and module._trainer, "datamodule", None)]
        if device in (None, self.root_device) and not any(is_overridden("transfer_batch_to_device", o) for o in owners):
            batch = self._device.to(batch, non_blocking=True)
        return super().batch_to_device(batch, device, dataloader_idx)

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        output = super().training_step(*args, **kwargs)
        return output if self._module.automatic_optimization else self._ending_step(output)

    def validation_step(self, *args: Any, **kwargs: Any) -> Any:
        return self._ending_step(super().validation_step(*args, **kwargs))

    def test_step(self, *args: Any, **kwargs: Any) -> Any:
        return self._ending_step(super().test_step(*args, **kwargs))

    def predict_step(self, *args: Any, **kwargs: Any) -> Any:
        return self._ending_step(super().predict_step(*args, **kwargs))

    @contextmanager
    def block_backward_sync(self) -> Iterator[None]:
        """Surrounds each micro-batch that only accumulates."""
        model: Any = self.model
        with nullcontext() if model is self._module else model.no_sync():
            yield
        self._device.mark_step()

    def pre_backward(self, closure_loss: torch.Tensor) -> None:
        if self.model is not None and self.model is not self._module and not self._module.automatic_optimization:
            modules.announce_backward(self.model, self._module, closure_loss)

    def optimizer_step(self, optimizer: Any, closure: Callable[[], Any], model: Any = None, **kwargs: Any) -> Any:
        plugin = self.precision_plugin
        if steps_plainly(plugin) and not kwargs:
            with_hooks = functools.partial(plugin._wrap_closure, model or self._module, optimizer, closure)
            return self._device.step(optimizer, with_hooks)
        return self._ending_step(
            super().optimizer_step(optimizer, lambda: self._ending_step(closure()), model, **kwargs)
        )

    def reduce(self, tensor: Any, group: Any = None, reduce_op: Any = "mean") -> Any:
        if collectives.is_subgroup(group):
            return super().reduce(tensor, group, reduce_op)
        return collectives.reduce(self._job, tensor, reduce_op)

    def save_checkpoint(self, checkpoint: dict[str, Any], filepath: Any, storage_options: Any = None) -> None:
        checkpoints.write(self._job, self.checkpoint_io, checkpoint, filepath, storage_options)

    def remove_checkpoint(self, filepath: Any) -> None:
        if not self._device.dry_run:  # A dry run has written no newer checkpoint to replace it.
            super().remove_checkpoint(filepath)

    def on_exception(self, exception: BaseException) -> None:
        """Keep torch's advice on unused parameters: Lightning's would name its own strategy."""

    def teardown(self) -> None:
        for metric in self._routed_metrics:
            metric.dist_sync_fn = None
        self._routed_metrics = ()
        module = self.model = self.lightning_module
        with nullcontext() if module is None else modules.keeping_ties(module):
            super().teardown()

    @property
    def _module(self) -> LightningModule:
        assert self.lightning_module is not None
        return self.lightning_module

    def _ending_step(self, output: Any) -> Any:
        self._device.mark_step()
        return output

    def _use_mixed_precision(self, precision: str) -> None:
        self.precision_plugin = TrainerMixedPrecision(precision, self._device)

    def _configure_launcher(self) -> None:
        self._plan(self.precision_plugin)
        if self.world_size > 1:
            super()._configure_launcher()


extend_connector(_AcceleratorConnector, DeviceStrategy)
replace_device_report()

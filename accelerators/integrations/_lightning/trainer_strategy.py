"""The Trainer's strategy."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import Any

import torch

from accelerators.integrations._sharding.whole_state import load_optimizer

from . import checkpoints, collectives, modules, sharding
from .batchnorm import DeviceLayerSync
from .precision import TrainerMixedPrecision, steps_plainly
from .strategy import SharedStrategy
from .trainer import adapt_trainer, refuse_weight_averaging
from .upstream import fabric, pl


class TrainerStrategy(SharedStrategy, pl.strategies.DDPStrategy):
    @contextmanager
    def tensor_init_context(self, empty_init: bool | None = None) -> Iterator[None]:
        """Surrounds `Trainer.init_module` and the module's `configure_model`."""
        if self._shard is None:
            self._start_early()
            with super().tensor_init_context(empty_init):
                yield
        else:
            with self._init_for_sharding(empty_init), self.precision_plugin.tensor_init_context():
                yield

    def setup_environment(self) -> None:
        if self._shards and self.world_size > 1:
            refuse_weight_averaging(self._module.trainer)
        super().setup_environment()
        if self.world_size > 1:
            fabric.utilities.seed.reset_seed()  # Only now, since seeding starts some runtimes.
        adapt_trainer(self._module.trainer, self._device, sharded=self._shards)

    def setup(self, trainer: pl.Trainer) -> None:
        fitting = trainer.state.fn == pl.trainer.states.TrainerFn.FITTING
        if self._shards:
            self._setup_shards()
        else:
            self._setup_replica(fitting)
        if fitting:
            self.setup_optimizers(trainer)
        self.setup_precision_plugin()
        if fitting:
            for optimizer in self.optimizers:
                modules.move_state(optimizer, self.root_device)
        self._device.mark_step()

    def model_to_device(self) -> None:
        if not self._shards:
            self._device.to(self._module)

    def batch_to_device(self, batch: Any, device: torch.device | None = None, dataloader_idx: int = 0) -> Any:
        if self.lightning_module is None and device in (None, self.root_device):
            batch = self._device.to(batch, non_blocking=True)  # A module's transfer_batch_to_device does this itself.
        return super().batch_to_device(batch, device, dataloader_idx)

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        if self._module.automatic_optimization:
            return super().training_step(*args, **kwargs)
        if not self._shards:
            return self._ending_step(super().training_step(*args, **kwargs))
        # This step updates the shards, so it cannot run inside one forward pass that holds their gathered copies.
        with self.precision_plugin.train_step_context():
            return self._ending_step(self._module.training_step(*args, **kwargs))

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
        module = self._module
        if self.model is not None and self.model is not module and not (module.automatic_optimization or self._shards):
            modules.announce_backward(self.model, module, closure_loss)

    def optimizer_step(self, optimizer: Any, closure: Callable[[], Any], model: Any = None, **kwargs: Any) -> Any:
        plugin = self.precision_plugin
        if steps_plainly(plugin) and not kwargs:
            with_hooks = functools.partial(plugin._wrap_closure, model or self._module, optimizer, closure)
            return self._device.step(optimizer, with_hooks)
        return self._ending_step(
            super().optimizer_step(optimizer, lambda: self._ending_step(closure()), model, **kwargs)
        )

    def reduce(self, tensor: Any, group: Any = None, reduce_op: Any = "mean") -> Any:
        return collectives.reduce(self._job, tensor, group, reduce_op, counted=0 in self._data_ranks)

    def lightning_module_state_dict(self) -> dict[str, Any]:
        return self._device.full_state_dict(self._module) if self._shards else super().lightning_module_state_dict()

    def optimizer_state(self, optimizer: torch.optim.Optimizer) -> dict[str, torch.Tensor]:
        return self._device.full_state_dict(optimizer) if self._shards else super().optimizer_state(optimizer)

    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        if self._shards:
            # Lightning restores before `setup`, when the module may be on meta, or have its `weights` still to come.
            self._shard_module()
        super().load_model_state_dict(checkpoint, strict)

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        if self._shards:
            for optimizer, state in zip(self.optimizers, checkpoint["optimizer_states"], strict=False):
                load_optimizer(optimizer, state)
        else:
            super().load_optimizer_state_dict(checkpoint)

    def save_checkpoint(self, checkpoint: dict[str, Any], filepath: Any, storage_options: Any = None) -> None:
        checkpoints.write(self._job, self.checkpoint_io, checkpoint, filepath, storage_options)

    def remove_checkpoint(self, filepath: Any) -> None:
        if not self._device.dry_run:  # A dry run has written no newer checkpoint to replace it.
            super().remove_checkpoint(filepath)

    def on_exception(self, exception: BaseException) -> None:
        """Keep torch's advice on unused parameters: Lightning's would name its own strategy."""

    def teardown(self) -> None:
        module = self.model = self.lightning_module
        if self._shards:
            # Lightning would move the module to the CPU, where the engine could not gather the shards.
            self.precision_plugin.teardown()
            self.checkpoint_io.teardown()
            return
        with nullcontext() if module is None else modules.keeping_ties(module):
            super().teardown()

    @property
    def _module(self) -> pl.LightningModule:
        assert self.lightning_module is not None
        return self.lightning_module

    @property
    def _shards(self) -> bool:
        """A module stays sharded after a run, so also under a later Trainer that did not ask for it."""
        module = self.lightning_module
        return self._shard is not None or (module is not None and sharding.is_sharded(module))

    def _setup_replica(self, fitting: bool) -> None:
        group = self._job.group
        if fitting and group and self._layer_sync:
            self.model = self._layer_sync.apply(self._module)
        self.precision_plugin.convert_module(self._module)
        if group and not fitting:
            modules.copy_from_first_rank(self._module, group)
        self.model_to_device()
        if fitting:
            self.model = self._replicate(self._module)

    def _setup_shards(self) -> None:
        self.model = self._shard_module()
        if type(self.precision_plugin).clip_grad_by_norm is pl.plugins.Precision.clip_grad_by_norm:
            vars(self.precision_plugin)["clip_grad_by_norm"] = functools.partial(sharding.clip, self._job)

    def _shard_module(self) -> torch.nn.Module:
        if not sharding.is_sharded(self._module):
            # Also for evaluation, since a later fit finds the module sharded.
            if self._job.group and self._layer_sync:
                self._layer_sync.apply(self._module)
            self.precision_plugin.convert_module(self._module)
        return sharding.shard(self._job, self._module, self._shard or {})

    def _ending_step(self, output: Any) -> Any:
        self._device.mark_step()
        return output

    def _use_mixed_precision(self, precision: str) -> None:
        self.precision_plugin = TrainerMixedPrecision(precision, self._device)

    def _configure_launcher(self) -> None:
        self._plan(self.precision_plugin)
        if type(self._layer_sync) is pl.plugins.TorchSyncBatchNorm:
            self._layer_sync = DeviceLayerSync(self._device)
        if self.world_size > 1:
            super()._configure_launcher()

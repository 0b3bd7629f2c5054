"""`DeviceTrainer`. Each override replaces a method that branches on the vendor, or hands raw tensors to the backend."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable
from typing import Any

import torch
from accelerate.state import AcceleratorState
from transformers import Trainer, TrainerCallback
from transformers.trainer import OPTIMIZER_NAME, SCHEDULER_NAME

from accelerators import ArgumentError, Device, get_device, load_checkpoint, save_checkpoint
from accelerators.integrations._huggingface import models, saving
from accelerators.integrations._huggingface.accelerator import DeviceAccelerator
from accelerators.integrations._huggingface.arguments import DeviceArguments
from accelerators.integrations._huggingface.state import current_group
from accelerators.integrations._replicas import is_replica


class _GeneratorKeeper(TrainerCallback):
    """On some lazy devices transformers ends an epoch with a mark of its own, which reseeds the generator.

    A run that resumes from that epoch's last step never makes that mark, so it is undone here.
    """

    kept: dict[str, Any] | None = None

    def on_epoch_begin(self, *args: Any, **kwargs: Any) -> None:
        self.kept = None

    def on_epoch_end(self, *args: Any, **kwargs: Any) -> None:
        if self.kept:
            current_group().device.set_rng_state(self.kept)


class DeviceTrainer(Trainer):
    """A `Trainer` on the device of its `DeviceArguments`. Without those, `device` names it."""

    args: DeviceArguments
    model: Any
    optimizer: Any
    lr_scheduler: Any
    current_flos: Any

    def __init__(
        self,
        model: Any = None,
        args: DeviceArguments | None = None,
        *more: Any,
        device: str | None = None,
        **options: Any,
    ) -> None:
        if args is None:
            args = DeviceArguments(output_dir="tmp_trainer", device=device)
        if not isinstance(args, DeviceArguments):
            raise ArgumentError(
                f"DeviceTrainer was given {type(args).__name__}, which has chosen a device and ranks by itself. "
                "Build DeviceArguments instead; it takes the same options."
            )
        self._device = args._join()
        if device is not None and get_device(device) is not self._device:
            raise ArgumentError(
                f"The trainer's device is {device!r}, but its arguments are for {self._device.name}. "
                "Name the device in DeviceArguments."
            )
        super().__init__(model, args, *more, **options)
        self._generator_keeper = _GeneratorKeeper()
        self.callback_handler.callbacks.insert(0, self._generator_keeper)

    def create_accelerator_and_postprocess(self) -> None:
        AcceleratorState._reset_state()  # It holds the precision of an earlier trainer.
        super().create_accelerator_and_postprocess()
        self.accelerator = DeviceAccelerator(self._device, **self._accelerator_options)
        self.gather_function = functools.partial(
            self.accelerator.gather_for_metrics, use_gather_object=self.args.eval_use_gather_object
        )
        if self.accelerator.compile_options and not self.args._compiler_was_named:
            del self.accelerator.compile_options["backend"]  # The device knows its own.
        self._device.manual_seed(self.args.seed)

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        return self.accelerator.skip_first_batches(dataloader, num_batches)

    def store_flos(self) -> None:
        self.state.total_flos += current_group().all_reduce(float(self.current_flos))
        self.current_flos = 0

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        if saving.skipped_in_dry_run(output_dir or self.args.output_dir):
            return
        self._device.mark_step()
        if self.args.should_save:
            self._save(output_dir, saving.host_weights(self.model))
        if _internal_call:
            current_group().barrier()  # Every rank goes on to look for the folder.
        elif self.args.push_to_hub:
            self.push_to_hub(commit_message="Model save", revision=self.args.hub_revision)

    def _build_accelerator_args(self, **kwargs: Any) -> dict[str, Any]:
        # The base class names the class that it builds, so the arguments are kept for building ours.
        self._accelerator_options = super()._build_accelerator_args(**kwargs)
        return self._accelerator_options

    def _move_model_to_device(self, model: torch.nn.Module, device: torch.device) -> None:
        if not self.accelerator.verify_device_map(model):
            models.place(model, self._device)

    def _validate_args(self) -> None:
        if self.optimizer is not None:
            models.place_state(self.optimizer)
        super()._validate_args()

    def _prepare_input(self, data: Any) -> Any:
        return self._device.to(data)

    def _wrap_model(self, model: torch.nn.Module, training: bool = True, dataloader: Any = None) -> torch.nn.Module:
        if not training or is_replica(model):
            return model
        if not self.args.activation_checkpointing_kwargs:
            for module in model.modules():
                if "_gradient_checkpointing_func" in vars(module):
                    vars(module)["_gradient_checkpointing_func"] = functools.partial(_recompute, self._device)
        # Anything else, such as a model that was compiled for evaluation, the base class would take for replicated.
        bare: torch.nn.Module = self.model
        return bare

    def _maybe_log_save_evaluate(
        self,
        tr_loss: torch.Tensor,
        grad_norm: torch.Tensor | float | None,
        model: torch.nn.Module,
        trial: Any,
        epoch: float,
        ignore_keys_for_eval: list[str] | None,
        start_time: float,
        learning_rate: float | None = None,
    ) -> None:
        steps = self.state.global_step - self._globalstep_last_logged
        if self.control.should_log and steps > 0:
            loss = current_group().all_reduce(tr_loss.item(), "mean")
            tr_loss -= tr_loss
            self._total_loss_scalar += loss
            self._globalstep_last_logged = self.state.global_step
            self.store_flos()
            logs = {"loss": loss / steps} | ({} if grad_norm is None else {"grad_norm": float(grad_norm)})
            logs["learning_rate"] = self._get_learning_rate() if learning_rate is None else learning_rate
            self.log(logs, start_time)
        super()._maybe_log_save_evaluate(
            tr_loss, grad_norm, model, trial, epoch, ignore_keys_for_eval, start_time, learning_rate
        )
        if self.state.epoch == epoch + 1:
            self._generator_keeper.kept = self._device.get_rng_state()

    def _save_checkpoint(self, model: torch.nn.Module, trial: Any) -> None:
        if not saving.skipped_in_dry_run(f"The checkpoint of step {self.state.global_step}"):
            super()._save_checkpoint(model, trial)
            current_group().barrier()  # No rank may load it before it is whole.

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        if self.args.should_save:
            for name, owner in ((OPTIMIZER_NAME, self.optimizer), (SCHEDULER_NAME, self.lr_scheduler)):
                save_checkpoint(owner.state_dict(), os.path.join(output_dir, name), collective=False)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if checkpoint is not None and os.path.isfile(os.path.join(checkpoint, OPTIMIZER_NAME)):
            for name, owner in ((OPTIMIZER_NAME, self.optimizer), (SCHEDULER_NAME, self.lr_scheduler)):
                owner.load_state_dict(load_checkpoint(os.path.join(checkpoint, name)))

    def _save_rng_state(self, output_dir: str) -> None:
        saving.save_generators(output_dir)

    def _load_rng_state(self, checkpoint: str | None) -> None:
        if checkpoint is not None and not saving.load_generators(checkpoint):
            super()._load_rng_state(checkpoint)


def _recompute(device: Device, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return device.recompute(function, *args, **kwargs)

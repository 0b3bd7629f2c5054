"""What replaces the methods of `Trainer` that branch on the vendor, or hand raw tensors to the backend."""

from __future__ import annotations

import functools
import math
import os
from contextlib import suppress
from typing import Any

import torch
import transformers.trainer
from accelerate.state import AcceleratorState
from accelerate.utils import TorchDynamoPlugin, recursively_apply
from transformers import Trainer
from transformers.trainer import OPTIMIZER_NAME, SCHEDULER_NAME
from transformers.trainer_utils import has_length

from accelerators import ArgumentError, is_sharded, load_checkpoint, save_checkpoint
from accelerators.integrations._huggingface import collectives, fillers, models, saving
from accelerators.integrations._huggingface.accelerator import DeviceAccelerator
from accelerators.integrations._huggingface.state import current_group, data_world_size, ranks_per_batch
from accelerators.integrations._replicas import is_replica
from accelerators.integrations._sharding.whole_state import load_optimizer
from accelerators.integrations._transformers import place, resuming, shard_option, weights
from accelerators.integrations._transformers.arguments import DeviceArguments
from accelerators.integrations._transformers.callbacks import ResumeCallback, TokenCallback
from accelerators.integrations._transformers.preemption import agree_on_jit_checkpoints
from accelerators.integrations._transformers.recompute import RecomputeCallback


class Overrides(Trainer):
    """It stands directly above `Trainer`, so another trainer's methods wrap these as they would wrap the originals."""

    args: DeviceArguments
    model: Any
    model_wrapped: Any
    optimizer: Any
    lr_scheduler: Any
    current_flos: Any
    gather_function: Any
    _checkpoint: str | None = None

    def __init__(self, model: Any = None, args: DeviceArguments | None = None, *more: Any, **options: Any) -> None:
        args = DeviceArguments(output_dir="tmp_trainer") if args is None else args
        require_ours(args)
        self._device = args._join()
        super().__init__(model, args, *more, **options)
        self._resume_callback, self._position = ResumeCallback(), resuming.PositionCallback()
        ours = self._position, self._resume_callback, TokenCallback(), RecomputeCallback(self._device)
        self.callback_handler.callbacks[:0] = ours
        agree_on_jit_checkpoints(self)
        load_models_on_the_host(args)  # Such as a reference model, which the subclass loads next.

    def create_accelerator_and_postprocess(self) -> None:
        AcceleratorState._reset_state()  # It holds the precision of an earlier trainer.
        names = vars(transformers.trainer)
        stock, names["Accelerator"] = names["Accelerator"], self._create_accelerator
        try:
            super().create_accelerator_and_postprocess()
        finally:
            names["Accelerator"] = stock
        self._device.manual_seed(self.args.seed)
        self._place(self.model)

    def call_model_init(self, trial: Any = None) -> torch.nn.Module:
        model = super().call_model_init(trial)
        self._place(model)
        if getattr(self, "is_in_train", False):
            self._shard(model)
        return model

    def train(self, *args: Any, **kwargs: Any) -> Any:
        if self.model_init is None:
            self._shard(self.model, self.optimizer)
        # Trainer skips preparing a model that has any wrapper, even the one from compiling it for evaluation.
        if is_sharded(self.model) or not is_replica(self.model_wrapped):
            self.model_wrapped = self.model
        return super().train(*args, **kwargs)

    def evaluation_loop(self, *args: Any, **kwargs: Any) -> Any:
        self._shard(self.model, self.optimizer)
        if self.gather_function == self.accelerator.gather:  # As in Seq2SeqTrainer.
            self.gather_function = self._gather_sequences
        output = super().evaluation_loop(*args, **kwargs)
        # sentence-transformers goes on to scatter its evaluator's inputs, which some backends and all sharded models
        # cannot take. With this flag, every rank runs the whole evaluator instead.
        if getattr(self, "evaluator", None) and (is_sharded(self.model) or self._device.device_type != "cpu"):
            self.is_fsdp_enabled = True
        return output

    def store_flos(self) -> None:
        self.state.total_flos += current_group().all_reduce(float(self.current_flos)) / ranks_per_batch()
        self.current_flos = 0

    def get_total_train_batch_size(self, args: Any) -> int:
        return super().get_total_train_batch_size(args) // ranks_per_batch()

    def set_initial_training_values(self, args: Any, dataloader: Any, *more: Any, **options: Any) -> Any:
        epochs, updates, *others, steps = super().set_initial_training_values(args, dataloader, *more, **options)
        totals = epochs, updates, steps
        epochs, steps = self._position.plan(args, dataloader, self._train_batch_size, self._checkpoint, totals)
        return epochs, updates, *others, steps

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        if saving.skipped_in_dry_run(output_dir or self.args.output_dir):
            return
        self._shard(self.model, self.optimizer)
        self._device.mark_step()
        sharded = is_sharded(self.model)
        whole = saving.host_weights(self.model) if sharded or self.args.should_save else {}
        if self.args.should_save:
            with weights.showing(self.model, whole):
                self._save(output_dir, dict(whole))
        if _internal_call or sharded:
            current_group().barrier()  # Every rank goes on to look for the folder.
        if self.args.push_to_hub and not _internal_call:
            self.push_to_hub(commit_message="Model save", revision=getattr(self.args, "hub_revision", None))

    def _create_accelerator(self, **options: Any) -> DeviceAccelerator:
        args, shard = self.args, shard_option.parse(self.args.shard)
        # Older releases leave these two to the environment.
        options.setdefault("mixed_precision", "fp16" if args.fp16 else "bf16" if args.bf16 else None)
        if args.torch_compile and "dynamo_plugin" not in options:
            options["dynamo_plugin"] = TorchDynamoPlugin(args.torch_compile_backend, args.torch_compile_mode)
        options["shard"] = shard
        accelerator = DeviceAccelerator(self._device, **options)
        if accelerator.compile_options and not args._compiler_was_named:
            del accelerator.compile_options["backend"]  # The device knows its own.
        return accelerator

    def _place(self, model: Any) -> None:
        """Move the model before `Trainer` does, because `Module.to()` unties weights on XLA."""
        wanted = isinstance(model, torch.nn.Module) and self.args.place_model_on_device is not False
        if wanted and not self.accelerator.verify_device_map(model):
            models.place(model, self._device)

    def _shard(self, model: Any, optimizer: Any = None) -> None:
        """This waits for the model's first use, because a subclass's `__init__` may still replace its `forward`."""
        if self.args.shard and not is_sharded(model):
            self.accelerator.prepare(model, optimizer)

    def _gather_sequences(self, data: Any) -> Any:
        """`gather_for_metrics` for tensors that may have several rows for a sample, as with `num_return_sequences`."""
        rows = fillers.rows_in_last_batch(self.accelerator.gradient_state.active_dataloader)
        if not rows or data_world_size() == 1:
            with collectives.once_per_batch():
                return self.accelerator.gather(data)

        def gather(tensor: torch.Tensor) -> Any:
            if len(tensor) % rows:
                return self.accelerator.gather_for_metrics(tensor)
            return self.accelerator.gather_for_metrics(tensor.unflatten(0, (rows, -1))).flatten(0, 1)

        return recursively_apply(gather, data)

    def _inner_training_loop(
        self, batch_size: Any = None, args: Any = None, resume_from_checkpoint: Any = None, *more: Any, **options: Any
    ) -> Any:
        self._checkpoint = resume_from_checkpoint
        try:
            return super()._inner_training_loop(batch_size, args, resume_from_checkpoint, *more, **options)
        finally:
            self._checkpoint = None
            self._position.close()

    def _load_callback_state(self) -> None:
        """`Trainer` calls this between loading its state and deriving the first epoch from that state's step."""
        stateful: Any = self.state.stateful_callbacks
        stateful.pop(place.KEY, None)
        super()._load_callback_state()
        self._position.steer(self.state)

    def _run_epoch(self, *args: Any, **options: Any) -> None:
        if self._position.is_shortened and has_length(loader := options["train_dataloader"]):
            updates = math.ceil(len(loader) / self.args.gradient_accumulation_steps)
            options |= {"steps_in_epoch": len(loader), "num_update_steps_per_epoch": updates}
        super()._run_epoch(*args, **options)  # type: ignore[no-untyped-call]

    def _prepare_input(self, data: Any) -> Any:
        return self._device.to(data)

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
            self._resume_callback.generators = self._device.get_rng_state()

    def _save_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        if not saving.skipped_in_dry_run(f"The checkpoint of step {self.state.global_step}"):
            super()._save_checkpoint(*args, **kwargs)
            current_group().barrier()  # No rank may load it before it is whole.

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        whole = self._device.full_state_dict(self.optimizer) if is_sharded(self.model) else None
        if self.args.should_save:
            states = whole or self.optimizer.state_dict(), self.lr_scheduler.state_dict()
            for name, state in zip((OPTIMIZER_NAME, SCHEDULER_NAME), states, strict=True):
                save_checkpoint(state, os.path.join(output_dir, name), collective=False)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if checkpoint is not None and os.path.isfile(path := os.path.join(checkpoint, OPTIMIZER_NAME)):
            load_optimizer(self.optimizer, load_checkpoint(path, mmap=is_sharded(self.model)))
            self.lr_scheduler.load_state_dict(load_checkpoint(os.path.join(checkpoint, SCHEDULER_NAME)))

    def _load_from_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        with weights.reading_adapters_on_the_host(self.model):
            super()._load_from_checkpoint(*args, **kwargs)

    def _load_best_model(self) -> None:
        with weights.reading_adapters_on_the_host(self.model):
            super()._load_best_model()

    def _save_rng_state(self, output_dir: str) -> None:
        saving.save_generators(output_dir)
        if self.args.should_save:
            self._position.save_order(output_dir)

    def _load_rng_state(self, checkpoint: str | None) -> None:
        self._load_generators(checkpoint)
        if self._position.is_shortened:  # Starting the loader draws a seed, which an unbroken run drew long ago.
            self._position.before_first_step(functools.partial(self._load_generators, checkpoint))

    def _load_generators(self, checkpoint: str | None) -> None:
        if checkpoint is not None and not saving.load_generators(checkpoint):
            with suppress(KeyError):  # A plain Trainer on another device saved only the host's generators.
                super()._load_rng_state(checkpoint)


def require_ours(args: object) -> None:
    if not isinstance(args, DeviceArguments):
        name = type(args).__name__
        remedy = "DeviceArguments" if name == "TrainingArguments" else f"on_device({name})"
        raise ArgumentError(
            f"The trainer was given {name}, which has chosen a device and ranks by itself. "
            f"Build {remedy} instead; it takes the same options."
        )


def load_models_on_the_host(args: DeviceArguments) -> None:
    """Given a path, TRL would spread the model over every device that this rank sees."""
    if hasattr(args, "model_init_kwargs"):
        args.model_init_kwargs = {"device_map": None, **(args.model_init_kwargs or {})}

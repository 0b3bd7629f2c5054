"""`DeviceArguments`."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import KW_ONLY, dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any

import torch
from accelerate import PartialState
from transformers import TrainingArguments, training_args
from transformers.training_args import OptimizerNames, ParallelMode

from accelerators import ArgumentError, Device
from accelerators.integrations._huggingface import sharding, state
from accelerators.integrations._huggingface.accelerator import autocast_dtype
from accelerators.integrations._sharding.options import ranks_per_batch
from accelerators.integrations._transformers import mixing, shard_option

if TYPE_CHECKING:
    Shard = bool | dict[str, Any] | str | None
else:
    Shard = dict | str | None  # The one union that HfArgumentParser reads as text.

# Older releases pass these to Accelerate through the environment, where they would reach every later trainer.
_LEAKED = ("ACCELERATE_MIXED_PRECISION", "ACCELERATE_DYNAMO_BACKEND", "ACCELERATE_DYNAMO_MODE")
# These use only torch's operators, to which a shard is the whole weight.
_PLAIN_OPTIMIZERS = (
    *("adamw_torch", "adamw_torch_fused", "sgd", "adagrad", "rmsprop", "adafactor"),
    *("schedule_free_adamw", "schedule_free_radam", "schedule_free_sgd"),
    *("galore_adamw", "galore_adafactor", "apollo_adamw"),
    # Those of bitsandbytes, whose kernels are registered as operators.
    *("adamw_bnb_8bit", "adamw_8bit", "paged_adamw_8bit", "paged_adamw_32bit"),
    *("ademamix", "ademamix_8bit", "paged_ademamix_8bit", "paged_ademamix_32bit"),
    *("lion_8bit", "lion_32bit", "paged_lion_8bit", "paged_lion_32bit"),
    *("rmsprop_bnb", "rmsprop_bnb_8bit", "rmsprop_bnb_32bit"),
)
_NOT_WHEN_SHARDED = {
    "bf16_full_eval": "Use bf16=True, or shard's dtype.",
    "fp16_full_eval": "Use fp16=True, or shard's dtype.",
    "save_on_each_node": "Only rank 0 gets the whole weights, so save to a folder that all hosts see.",
    "precompute_ref_log_probs": "It runs the model before that is sharded. Drop it; the reference is sharded too.",
}

# Beside an older Accelerate, 4.56 leaves this name in an annotation undefined, and HfArgumentParser fails on it.
vars(training_args).setdefault("ParallelismConfig", object)


class _NameInDeviceOut:
    """A field that is given a device's name, but reads as the `torch.device` that transformers expects there."""

    def __get__(self, args: "DeviceArguments | None", owner: type) -> Any:
        return None if args is None else args._setup_devices

    def __set__(self, args: "DeviceArguments", name: str | torch.device | None) -> None:
        if isinstance(name, torch.device) and (group := state.started_group()) and name == group.device.torch_device:
            name = group.device.name  # dataclasses.replace() passes on what it read.
        if not isinstance(name, str | None) or "_setup_devices" in vars(args):
            raise ArgumentError(f"The device cannot be set to {name!r}. Build DeviceArguments with a device's name.")
        vars(args)["_device_name"] = name


class _CheckedAsForTheCpu(TrainingArguments):
    """Runs transformers' checks as for the CPU, since they refuse bfloat16 on any device that it does not know."""

    def __post_init__(self) -> None:
        use_cpu, pins, stand_in = self.use_cpu, self.dataloader_pin_memory, object()
        variables = {name: os.environ.get(name) for name in _LEAKED}
        vars(self)["use_cpu"] = stand_in  # Not True, to which a deprecated option may set it.
        try:
            super().__post_init__()  # type: ignore[no-untyped-call]
        finally:
            self.use_cpu = use_cpu if self.use_cpu is stand_in else self.use_cpu
            self.dataloader_pin_memory = pins and not self.use_cpu
            for name, value in variables.items():
                os.environ.pop(name, None)
                os.environ.update({} if value is None else {name: value})


@dataclass(repr=False)  # The inherited one hides tokens.
class DeviceArguments(_CheckedAsForTheCpu):
    """`TrainingArguments` that start the device and its process group.

    Attributes:
        device: A device's name. It reads as the `torch.device`.
        shard: True, or a dict of the options of `Device.shard`, to spread the model over the ranks.
    """

    _device_name = None
    # transformers' default needs a fused kernel, which few devices have.
    optim: OptimizerNames | str = "adamw_torch"
    _: KW_ONLY
    device: str | None = _NameInDeviceOut()  # type: ignore[assignment]
    shard: Shard = field(
        default=False,
        metadata={"help": "Shard the model. Takes device.shard's options as JSON.", "nargs": "?", "const": "true"},
    )

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        mixing.join_dataclasses(cls, DeviceArguments)
        mixing.keep_above_base(cls, _CheckedAsForTheCpu)

    def __post_init__(self) -> None:
        names = ("deepspeed", "fsdp", "parallelism_config")
        state.refuse_sharding({name: getattr(self, name, None) for name in names})
        self.shard = shard_option.parse(self.shard)
        self._compiler_was_named = self.torch_compile_backend is not None
        # Start the device first: the base class's checks import vendor code, which reads the rank's variables.
        _ = self._setup_devices
        super().__post_init__()
        if self.use_cpu and (device := self._setup_devices).type != "cpu":
            raise ArgumentError(f'Another option asked for the CPU after {device} had started. Pass device="cpu".')
        vars(self.accelerator_config).pop("use_configured_state", None)  # The base class uses it up too.
        for precision in ("bf16", "fp16"):
            if getattr(self, precision):
                autocast_dtype(state.current_group().device, precision)
        if self.shard:
            self._check_shard()

    @property
    def parallel_mode(self) -> ParallelMode:
        return ParallelMode.DISTRIBUTED if self.world_size > 1 else ParallelMode.NOT_PARALLEL

    @property
    def place_model_on_device(self) -> bool | None:
        return False if self.shard else super().place_model_on_device

    @contextmanager
    def main_process_first(self, local: bool = True, desc: str = "work") -> Iterator[None]:
        with state.current_group().main_first(local=local):
            yield

    def to_dict(self) -> dict[str, Any]:
        """Has `device` and `shard` only if they were given, since other libraries build their own class from it."""
        values: dict[str, Any] = super().to_dict()  # type: ignore[no-untyped-call]
        shard = shard_option.parse(self.shard)
        own = {"device": self._device_name, "shard": shard if isinstance(shard, bool) else shard.plain()}
        if self.world_size > 1:  # Such a class must not reset the ranks, or each would train alone.
            values["accelerator_config"] = {**values["accelerator_config"], "use_configured_state": True}
        return {name: value for name, value in (values | own).items() if value or name not in own}

    @cached_property
    def _setup_devices(self) -> torch.device:
        return self._join().torch_device

    def _join(self) -> Device:
        device = state.choose_device(self._device_name, use_cpu=self.use_cpu)
        if self.ddp_backend not in (None, device.distributed_backend):
            raise ArgumentError(
                f"ddp_backend is {self.ddp_backend!r}, but {device.name} needs {device.distributed_backend}. Drop it."
            )
        group = state.join(device, self.ddp_timeout)
        self.distributed_state = PartialState()
        self._n_gpu = 0 if device.device_type == "cpu" else 1  # More would turn on nn.DataParallel.
        if group.world_size > 1:
            self.local_rank = group.local_rank  # Scripts test it against -1.
        return device

    def _check_shard(self) -> None:
        options = sharding.checked_options(state.current_group(), shard_option.parse(self.shard))
        if hasattr(self, "num_generations") and ranks_per_batch(options, self.world_size) > 1:
            raise ArgumentError(
                f"{type(self).__name__} groups each prompt's generations by rank, so ranks cannot share a batch. "
                "Leave tensor and context out of shard."
            )
        for name, remedy in _NOT_WHEN_SHARDED.items():
            if getattr(self, name, False):
                raise ArgumentError(f"{name} cannot be combined with shard. {remedy}")
        optim = OptimizerNames(self.optim).value
        if optim not in _PLAIN_OPTIMIZERS:
            raise ArgumentError(
                f"optim={optim!r} cannot be combined with shard: it updates weights or keeps state in a way of its "
                "own, which may see only this rank's part. Use one of torch or of bitsandbytes, or drop shard."
            )

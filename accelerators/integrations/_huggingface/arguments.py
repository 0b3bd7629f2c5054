"""`DeviceArguments`."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from accelerate import PartialState
from transformers import TrainingArguments
from transformers.training_args import OptimizerNames, ParallelMode

from accelerators import ArgumentError, Device
from accelerators.integrations._huggingface import state
from accelerators.integrations._huggingface.accelerator import autocast_dtype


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


@dataclass
class DeviceArguments(TrainingArguments):
    """`TrainingArguments` that start the device and its process group. `device` takes a device's name."""

    _device_name = None
    device: str | None = _NameInDeviceOut()  # type: ignore[assignment]
    # transformers' default needs a fused kernel, which few devices have.
    optim: OptimizerNames | str = "adamw_torch"

    def __post_init__(self) -> None:
        state.refuse_sharding({name: getattr(self, name) for name in ("deepspeed", "fsdp", "parallelism_config")})
        self._compiler_was_named = self.torch_compile_backend is not None
        # First, because the checks of the base class load vendor code, which must find its placement in force.
        _ = self._setup_devices
        super().__post_init__()  # type: ignore[no-untyped-call]

    @property
    def parallel_mode(self) -> ParallelMode:
        return ParallelMode.DISTRIBUTED if self.world_size > 1 else ParallelMode.NOT_PARALLEL

    @contextmanager
    def main_process_first(self, local: bool = True, desc: str = "work") -> Iterator[None]:
        with state.current_group().main_first(local=local):
            yield

    def to_dict(self) -> dict[str, Any]:
        return {**super().to_dict(), "device": self._device_name}  # type: ignore[no-untyped-call]

    @cached_property
    def _setup_devices(self) -> torch.device:
        return self._join().torch_device

    def _join(self) -> Device:
        device = state.choose_device(self._device_name, use_cpu=self.use_cpu)
        if self.ddp_backend not in (None, device.distributed_backend):
            raise ArgumentError(
                f"ddp_backend is {self.ddp_backend!r}, but {device.name} needs {device.distributed_backend}. Drop it."
            )
        state.join(device, self.ddp_timeout)
        self.distributed_state = PartialState()
        self._n_gpu = 0 if device.device_type == "cpu" else 1  # More would turn on nn.DataParallel.
        return device

    def _validate_args(self) -> None:
        for precision in ("bf16", "fp16"):
            if getattr(self, precision):
                autocast_dtype(state.current_group().device, precision)
        # Without this switch, bfloat16 is refused on every device that transformers does not know.
        use_cpu, self.use_cpu = self.use_cpu, True
        try:
            super()._validate_args()  # type: ignore[no-untyped-call]
        finally:
            self.use_cpu = use_cpu

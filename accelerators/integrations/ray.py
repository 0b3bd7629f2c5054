"""Ray Train on any registered device: `TorchTrainer(loop, torch_config=DeviceConfig(), ...)`."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any

from accelerators import AcceleratorError, ArgumentError
from accelerators.integrations._extras import needs_extra

with needs_extra("ray"):
    from ray.exceptions import RayTaskError
    from ray.train.backend import Backend
    from ray.train.torch import TorchConfig

    from accelerators.integrations._ray import worker

__all__ = ["DeviceConfig"]


@dataclass
class DeviceConfig(TorchConfig):
    """Starts each worker's device and process group. In the loop, `get_device().init_process_group()` returns it.

    `device` is a device's name; it is resolved on the workers, since the driver may have none. With `precompile`, the
    run only extracts graphs, and each node compiles them at its end. `timeout_s` bounds each collective.
    """

    device: str | None = None
    precompile: bool = False
    timeout_s: int = field(default=1800, kw_only=True)
    # The device decides both. TorchTrainer would replace an empty backend with its own guess.
    backend: str | None = field(default="auto", init=False, repr=False)
    init_method: str = field(default="env", init=False, repr=False)

    def __post_init__(self) -> None:
        if not isinstance(self.device, str | None):
            raise ArgumentError(f"The device is {self.device!r}, but must be a name, which each worker looks up.")

    @property
    def backend_cls(self) -> type[Backend]:
        return _DeviceBackend

    @property
    def train_func_context(self) -> Callable[[], AbstractContextManager[None]]:
        return worker.training

    def to_dict(self) -> dict[str, Any]:
        inherited: dict[str, Any] = getattr(super(), "to_dict", dict)()  # Older releases of Ray have none.
        return {**inherited, "device": self.device, "precompile": self.precompile}


class _DeviceBackend(Backend):
    """Ray makes one instance of this per process, so it keeps no state."""

    def on_training_start(self, worker_group: Any, backend_config: Any) -> None:
        address, port = worker_group.execute_single(0, worker.find_store_address)
        claims = worker_group.execute(worker.configure, address, port, backend_config.device, backend_config.precompile)
        worker.check_claims(claims, worker_group.get_resources_per_worker())
        # Before the loop is unpickled, since its imports may load vendor code, which must find the device placed.
        worker_group.execute(worker.start_group, backend_config.timeout_s)

    def on_shutdown(self, worker_group: Any, backend_config: Any) -> None:
        # Ray also shuts down after a failure and before a restart, when graphs may be missing.
        if backend_config.precompile and all(worker_group.execute(worker.has_finished)):
            try:
                worker_group.execute(worker.compile_once_per_node)
            except RayTaskError as error:
                # Ray would only log its own type of error here, and report success.
                raise AcceleratorError(f"Precompilation failed: {error.cause}") from error

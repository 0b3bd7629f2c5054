"""Activation: the one place where decisions are applied to the process."""

from __future__ import annotations

import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING

from accelerators._interfaces.driver import Driver, require_available
from accelerators._probe import explain
from accelerators._runtime import state
from accelerators._utils.messages import describe
from accelerators._utils.parsing import release
from accelerators.errors import AcceleratorError, DeviceUnavailableError, PlacementError, RendezvousError
from accelerators.host import _environ
from accelerators.launchers._detect import get_ranks
from accelerators.protocol import Placement, Probe, Ranks, Status

if TYPE_CHECKING:
    import torch

_OLDEST_TORCH = (2, 5)


class Activation:
    """How far one device has been started in this process."""

    def __init__(self, device: Driver) -> None:
        self._device = device
        self._lock = threading.RLock()
        self._started: tuple[Ranks, Placement] | None = None
        self.thread = threading.local()
        """Has a `torch_device` once the calling thread is bound."""

    @property
    def ranks(self) -> Ranks | None:
        """The ranks that the runtime was started for."""
        return self._started[0] if self._started else None

    def activate(self, ranks: Ranks | None) -> torch.device:
        """Start the device outside a rendezvous, and bind the calling thread."""
        with self._lock:
            if self._started is None or ranks is not None:
                self.refuse_replay()
                ranks = ranks or get_ranks(host=self._device.host)
                if self._started is None:
                    self._refuse_before_group(ranks)
                placement = self.place(ranks)
                self.import_torch(ranks)
                self.start(ranks, placement, {})
        return self.bind_thread()

    def refuse_replay(self) -> None:
        if self._device.host._replayed:
            raise DeviceUnavailableError(
                f"This {self._device.name} device belongs to a replayed host, so it can decide but not activate. "
                "Call get_device() without a host.",
                self._device.probe(),
            )

    def place(self, ranks: Ranks) -> Placement:
        """The placement for those ranks, which must be the one in force if the runtime has started."""
        if self._started and self._started[0] == ranks:
            return self._started[1]
        require_available(self._device)
        placement = self._device.place(ranks)
        if self._started:
            earlier, held = self._started
            resized = self._device.group_first and (earlier.rank, earlier.world_size) != (ranks.rank, ranks.world_size)
            if resized or (held.device, held.physical) != (placement.device, placement.physical):
                raise PlacementError(
                    f"{self._device.name} already runs as {_summary(earlier, held)}, and cannot become "
                    f"{_summary(ranks, placement)}. Call init_process_group() before anything else uses the device."
                )
        return placement

    def import_torch(self, ranks: Ranks) -> None:
        if self._started:
            return
        self._device.host._before_torch_import()
        with self.vendor_code("import torch"):
            _environ.export(self._device.import_env(ranks))
            import torch
        if release(torch.__version__)[:2] < _OLDEST_TORCH:
            raise self._unusable(
                Status.no_software, f"torch {torch.__version__} is too old", "Install torch 2.5 or later"
            )

    def start(self, ranks: Ranks, placement: Placement, agreed: Mapping[str, str]) -> None:
        with self._lock:
            if self._started is None:
                with self.vendor_code(f"start on {placement.device}"):
                    _environ.export({**placement.env, **agreed})
                    self._device.load_runtime(ranks, placement)
                state.set_device(self._device)
                if self._device.device_type not in ("cpu", "cuda", "xpu", "mps"):
                    import torch

                    # In evaluation, TransformerEncoder would hand the device nested tensors, which it does not have.
                    torch.backends.mha.set_fastpath_enabled(False)
            self._started = (ranks, placement)

    def bind_thread(self) -> torch.device:
        import torch

        assert self._started
        placement = self._started[1]
        self._device.bind_thread(placement)
        self.thread.torch_device = torch_device = torch.device(placement.device)
        return torch_device

    @contextmanager
    def vendor_code(self, action: str) -> Iterator[None]:
        """Run code that may write variables, and may fail in ways that name neither the device nor a remedy."""
        try:
            with _environ.vendor_writes():
                yield
        except AcceleratorError:
            raise
        except Exception as error:
            status = Status.no_software if isinstance(error, ImportError) else Status.broken
            remedy = "Check the installation with `accelerators doctor`, and that no other process holds the device"
            raise self._unusable(status, f"could not {action}: {describe(error)}", remedy) from error

    def _unusable(self, status: Status, reason: str, remedy: str) -> DeviceUnavailableError:
        probe = Probe(status, reason=reason, remedy=remedy)
        return DeviceUnavailableError(explain(self._device.name, probe), probe)

    def _refuse_before_group(self, ranks: Ranks) -> None:
        if self._device.group_first and ranks.world_size > 1 and not state.default_group_exists():
            raise RendezvousError(
                f"On {self._device.name}, the {ranks.world_size} ranks must connect before the runtime starts. "
                "Call device.init_process_group() before anything else uses the device."
            )


def _summary(ranks: Ranks, placement: Placement) -> str:
    return f"rank {ranks.rank} of {ranks.world_size} on {placement.device} (physical {placement.physical})"

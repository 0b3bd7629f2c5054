"""The two ways in which a group's data travels: on the device's backend, or between the hosts."""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property

from accelerators.distributed.transport.communicator import Communicator


class Channels:
    def __init__(self, device: Communicator, connect_host: Callable[[], Communicator]) -> None:
        self.device = device
        self._connect_host = connect_host

    @cached_property
    def host(self) -> Communicator:
        """Connected at first use, since gloo connects every rank to every other."""
        return self._connect_host()

    def release(self) -> None:
        vars(self).pop("host", None)
        del self._connect_host

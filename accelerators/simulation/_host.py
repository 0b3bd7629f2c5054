"""The host of a simulated process: the preset's hardware and packages, with the process's own variables."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Mapping
from typing import Any, cast

from accelerators._hosts.live import LIVE_HOST
from accelerators._hosts.view import HostView
from accelerators.host import Host
from accelerators.simulation._preset import Preset

_HARDWARE_FOLDERS = ("/dev/", "/sys/", "/proc/driver/")


class SimulatedHost(HostView):
    def __init__(self, preset: Preset) -> None:
        super().__init__(Host.from_snapshot(preset.snapshot()))
        self._replayed = False
        self._simulated_device = preset.device

    @property
    def env(self) -> Mapping[str, str]:
        return ChainMap(cast(Any, LIVE_HOST.env), dict(self._inner.env))

    @property
    def initial_env(self) -> Mapping[str, str]:
        return ChainMap(cast(Any, LIVE_HOST.initial_env), dict(self._inner.env))

    def _files_at(self, path: str) -> Host:
        # Real hardware stays hidden, but a launcher's host file must be found.
        return self._inner if f"{path}/".startswith(_HARDWARE_FOLDERS) or self._inner.exists(path) else LIVE_HOST

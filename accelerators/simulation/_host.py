"""The host of a simulated process: the preset's hardware and packages, with the process's own variables."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Callable, Mapping
from typing import Any, cast

from accelerators._interfaces.preset import Preset
from accelerators.host import Host
from accelerators.host._base import LIVE_HOST
from accelerators.host._views import HostView

_HARDWARE_FOLDERS = ("/dev/", "/sys/", "/proc/driver/")


class SimulatedHost(HostView):
    def __init__(self, preset: Preset, install: Callable[[], object]) -> None:
        super().__init__(Host.from_snapshot(preset.snapshot()))
        self._replayed = False
        self._simulated_device = preset.device
        self._install = install

    @property
    def env(self) -> Mapping[str, str]:
        return ChainMap(cast(Any, LIVE_HOST.env), dict(self._inner.env))

    @property
    def initial_env(self) -> Mapping[str, str]:
        return ChainMap(cast(Any, LIVE_HOST.initial_env), dict(self._inner.env))

    def _before_torch_import(self) -> None:
        self._install()

    def _files_at(self, path: str) -> Host:
        # Real hardware stays hidden, but a launcher's host file must be found.
        return self._inner if f"{path}/".startswith(_HARDWARE_FOLDERS) or self._inner.exists(path) else LIVE_HOST

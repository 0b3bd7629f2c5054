"""No launcher."""

from __future__ import annotations

from accelerators._interfaces.launcher import Launcher
from accelerators.host import Host
from accelerators.protocol import Ranks


class NoLauncher(Launcher):
    """Never detected. It is used when no other launcher is, or when ACCELERATORS_LAUNCHER=none asks for it."""

    name = "none"
    priority = 0

    def detect(self, host: Host) -> bool:
        return False

    def ranks(self, host: Host) -> Ranks:
        return Ranks()

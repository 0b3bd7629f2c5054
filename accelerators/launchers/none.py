"""No launcher."""

from __future__ import annotations

from accelerators._interfaces.launcher import Launcher
from accelerators.host import Host
from accelerators.protocol import Ranks


class NoLauncher(Launcher):
    """Never detected: it is what remains, and what ACCELERATORS_LAUNCHER=none asks for."""

    name = "none"
    priority = 0

    def detect(self, host: Host) -> bool:
        return False

    def ranks(self, host: Host) -> Ranks:
        return Ranks()

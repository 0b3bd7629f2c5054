"""How far this rank has got. The hot paths only count here, and the watchdog reads."""

from __future__ import annotations

import threading


class Progress:
    __slots__ = ("collective", "collectives", "in_collective", "steps", "thread", "used")

    def __init__(self) -> None:
        self.restart()

    def restart(self) -> None:
        self.used = False
        """Set by each use of the device. Not a count, which torch.compile would guard on and recompile for."""
        self.steps = 0
        self.collectives = 0
        self.collective: str | None = None
        """The name of the latest one that was started."""
        self.in_collective = False
        self.thread = threading.get_ident()
        """The thread that took the latest step, started the latest collective or formed the group."""


progress = Progress()

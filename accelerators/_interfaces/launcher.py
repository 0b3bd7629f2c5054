"""`Launcher`: what a plugin subclasses to read ranks from another launcher."""

from __future__ import annotations

from abc import ABC, abstractmethod

from accelerators._utils.messages import normalize_name
from accelerators.host import Host
from accelerators.protocol import Ranks


class Launcher(ABC):
    """Reads a process's ranks from what one launcher left in its environment."""

    name: str
    """What `Ranks.launcher` and `ACCELERATORS_LAUNCHER` call it, in lower case."""
    priority: int = 50
    """Of nested launchers, the one of highest priority is taken to be the innermost."""

    @abstractmethod
    def detect(self, host: Host) -> bool:
        """Whether this launcher started the process."""

    @abstractmethod
    def ranks(self, host: Host) -> Ranks:
        """The ranks, or a `LauncherError` that quotes the variables at fault."""

    def job_id(self, host: Host) -> str | None:
        """Text that all ranks of this launch share and no concurrent launch does, where there is any."""
        return None


def check_launcher(launcher: Launcher) -> None:
    if normalize_name(launcher.name) != launcher.name or not isinstance(launcher.priority, int):
        raise TypeError(f"{type(launcher).__name__} needs a lower-case name and a whole number as its priority")

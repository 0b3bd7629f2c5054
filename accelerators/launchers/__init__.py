"""The built-in launchers, registered through the same hook as any plugin's."""

from accelerators.hookspecs import hookimpl
from accelerators.launchers.launcher import Launcher


@hookimpl
def accelerators_launchers() -> list[Launcher]:
    return []

"""The built-in launchers, registered through the same hook as any plugin's."""

from accelerators.hookspecs import hookimpl
from accelerators.launchers.env import Env
from accelerators.launchers.launcher import Launcher
from accelerators.launchers.torchrun import Torchrun


@hookimpl
def accelerators_launchers() -> list[Launcher]:
    return [Torchrun(), Env()]

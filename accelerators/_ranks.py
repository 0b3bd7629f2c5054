"""Finding the launcher that started this process, and the ranks that it gives."""

from __future__ import annotations

from accelerators import _plugins
from accelerators._hosts.disowned import DisownedHost
from accelerators.host import Host
from accelerators.launchers.launcher import Launcher, check_launcher
from accelerators.protocol import Ranks


def get_ranks(*, host: Host | None = None) -> Ranks:
    """This process's ranks, from the innermost launcher; a world of one where there is none."""
    launcher, host = _innermost(host or Host.current())
    return launcher.ranks(host) if launcher else Ranks()


def get_job_id(host: Host) -> str | None:
    launcher, host = _innermost(host)
    return launcher.job_id(host) if launcher else None


def _innermost(host: Host) -> tuple[Launcher | None, Host]:
    plugins = _plugins.plugins(host.env)
    disowned = {name for each in plugins for name in each.collect("accelerators_disowned_variables", str, host=host)}
    host = DisownedHost(host, disowned)
    launchers = [
        found for each in plugins for found in each.collect("accelerators_launchers", Launcher, check_launcher)
    ]  # type: ignore[type-abstract]
    launchers.sort(key=lambda launcher: (-launcher.priority, launcher.name))
    return next((launcher for launcher in launchers if launcher.detect(host)), None), host

"""The launcher's own process, for what its variables do not tell."""

from __future__ import annotations

from accelerators.host import Host

_MOST_GENERATIONS = 32


def ancestor_arguments(host: Host, program: str) -> list[str]:
    """The command line of the nearest ancestor that runs this program; empty without one, or without Linux's /proc.

    No other ancestor's command line is read, so none ends up in a captured snapshot.
    """
    process = "self"
    for _ in range(_MOST_GENERATIONS):
        # "pid (name) state parent ...", where the name may itself hold spaces and brackets.
        start, _bracket, rest = (host.read(f"/proc/{process}/stat") or "").rpartition(")")
        if start.partition("(")[2] == program:
            return (host.read(f"/proc/{process}/cmdline") or "").replace("\0", " ").split()
        if len(fields := rest.split()) < 2:
            break
        process = fields[1]
    return []

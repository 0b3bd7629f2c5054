"""Reading ranks from variables, with errors that quote the variables at fault."""

from __future__ import annotations

from typing import Any

from accelerators._utils.parsing import whole_number
from accelerators.errors import LauncherError
from accelerators.host import Host
from accelerators.protocol import Ranks

_CONVENTIONAL_PORT = 29500
# Below the ephemeral ports of Linux (from 32768), Kubernetes' node ports (from 30000) and torchrun's defaults.
_DERIVED_PORTS = range(20000, 29000)

_REMEDY = "Correct the job's variables, or set ACCELERATORS_LAUNCHER=none to run as a single process."


def text(host: Host, name: str) -> str | None:
    """A variable's value. An empty one counts as unset, as it does for torch."""
    return host.env.get(name, "").strip() or None


def is_set(host: Host, *names: str) -> bool:
    return all(text(host, name) for name in names)


def is_positive(host: Host, name: str) -> bool:
    return bool(whole_number(text(host, name) or ""))


def first_set(host: Host, *names: str) -> str:
    """The first of these names that is set, else the first."""
    return next((name for name in names if is_set(host, name)), names[0])


def number(host: Host, name: str) -> int | None:
    value = text(host, name)
    if value is None:
        return None
    if (parsed := whole_number(value)) is None:
        raise refusal(f"{quote(host, name)} is not a whole number of 0 or more.")
    return parsed


def quote(host: Host, *names: str) -> str:
    return ", ".join(f"{name}={value[:100]!r}" for name in names if (value := text(host, name)))


def refusal(problem: str) -> LauncherError:
    return LauncherError(f"{problem} {_REMEDY}")


def hosts_in(host: Host, variable: str) -> list[str]:
    """The first word of each line of the host file that a variable names."""
    path = text(host, variable)
    lines = ((host.read(path) if path else None) or "").removeprefix("\ufeff").splitlines()
    return [words[0] for line in lines if (words := line.partition("#")[0].split())]


def derived_port(job_id: str | None, step: int = 0) -> int:
    """A port that all ranks compute alike, that other steps of the job do not share, and other jobs seldom do."""
    if job_id is None:
        return _CONVENTIONAL_PORT
    import zlib

    return _DERIVED_PORTS[(zlib.crc32(job_id.encode(errors="replace")) + step) % len(_DERIVED_PORTS)]


def read_ranks(
    host: Host, launcher: str, *, address: str | None = None, port: int | None = None, **sources: str | int | None
) -> Ranks:
    """Build `Ranks` from `sources`, which gives each identity field as the name of a variable or as a number.

    The user's MASTER_ADDR and MASTER_PORT win over `address` and `port`. A job on one node uses loopback rather
    than `address`, since a scheduler's name for a node need not resolve.
    """
    fields: dict[str, Any] = {
        field: number(host, source) if isinstance(source, str) else source for field, source in sources.items()
    }
    names = [source for source in sources.values() if isinstance(source, str)]
    if missing := [str(sources[field]) for field in ("rank", "world_size") if fields[field] is None]:
        found = f" It found only {quote(host, *names)}." if quote(host, *names) else ""
        raise refusal(f"The {launcher} launcher needs {' and '.join(missing)}, which this process lacks.{found}")
    if fields["world_size"] in (1, fields.get("local_world_size")):
        address = None
        if fields.get("node_rank"):
            raise refusal(f"All ranks are on one node, yet it is not node 0: {quote(host, *names)}.")
    users_port = number(host, "MASTER_PORT")
    try:
        return Ranks(
            **fields,
            master_addr=text(host, "MASTER_ADDR") or address,
            master_port=port if users_port is None else users_port,
            launcher=launcher,
        )
    except LauncherError as error:
        raise refusal(f"{error} The {launcher} launcher found {quote(host, *names, 'MASTER_PORT')}.") from None

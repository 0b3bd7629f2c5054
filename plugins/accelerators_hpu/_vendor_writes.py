"""Telling the variables that importing habana_frameworks.torch wrote from those that the user set."""

from __future__ import annotations

from accelerators import Host

DISTRIBUTION = "habana-torch-plugin"
VISIBLE = "HABANA_VISIBLE_MODULES"
MODULE_ID = "HLS_MODULE_ID"
ANY_MODULE = "any"
"""`Placement.physical` where the bridge takes the first free card."""

_FILLED_IN = {"MASTER_ADDR": "localhost", "MASTER_PORT": "12345"}
_COPIED = {
    "RANK": "OMPI_COMM_WORLD_RANK",
    "LOCAL_RANK": "OMPI_COMM_WORLD_LOCAL_RANK",
    "WORLD_SIZE": "OMPI_COMM_WORLD_SIZE",
}


def rendezvous_variables(host: Host) -> list[str]:
    """The rank variables that have changed, since the process started, to the values that the import writes."""
    written = [name for name, source in _COPIED.items() if _became(host, name, host.env.get(source))]
    # If the script set RANK itself, it may have chosen this address and port too, so they are kept.
    if "RANK" in written or not _became(host, "RANK", host.env.get("RANK")):
        written += [name for name, value in _FILLED_IN.items() if _became(host, name, value)]
    return written if written and host.package_version(DISTRIBUTION) else []


def wrote_module_id(host: Host) -> bool:
    """Whether the import set the module id. It uses the visible list's entry at the local rank, or else that rank."""
    local_rank = host.env.get("LOCAL_RANK", "")
    entries = {str(index): entry for index, entry in enumerate(host.env.get(VISIBLE, "").split(","))}
    return _became(host, MODULE_ID, entries.get(local_rank) if VISIBLE in host.env else local_rank)


def _became(host: Host, name: str, value: str | None) -> bool:
    return bool(value) and host.env.get(name) == value and host.initial_env.get(name) != value

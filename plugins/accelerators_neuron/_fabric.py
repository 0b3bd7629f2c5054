"""How the runtimes of a job find each other: the root communicator's address, and EFA between nodes."""

from __future__ import annotations

import re
from collections.abc import Sequence

from accelerators import Host, Peer, Ranks, RendezvousError, Status
from accelerators.plugin_utils import unusable
from accelerators_neuron._hardware import has_efa

ROOT = "NEURON_RT_ROOT_COMM_ID"
_XLA_DEFAULT_PORT = ":62182"
_LOOPBACK = ("localhost:", "127.", "[::1]:")
_EFA = {"FI_PROVIDER": "efa", "FI_EFA_USE_DEVICE_RDMA": "1", "FI_EFA_FORK_SAFE": "1"}


def users_root(host: Host) -> str | None:
    """The root communicator's address, if the user set one."""
    text = host.env.get(ROOT, "")
    # Ignore the default that importing torch_xla writes: localhost fails on two nodes, and a fixed port for two jobs.
    is_default = text.startswith("localhost:") or text.endswith(_XLA_DEFAULT_PORT)
    if not text.strip() or (is_default and text != host.initial_env.get(ROOT)):
        return None
    match = re.fullmatch(r"(\[[^\s\[\]]+\]|[^\s:\[\]]+):([0-9]{1,5})", text.strip())
    if match is None or not 0 < int(match[2]) < 65536:
        remedy = "Unset it, or give rank 0's address and a free port, as in 10.0.0.1:46820 or [fd00::1]:46820."
        raise unusable(Status.broken, f"{ROOT}={text!r:.200} is not HOST:PORT", remedy)
    return match[0]


def agree_on_root(peers: Sequence[Peer]) -> str:
    """The value that the user gave any of the ranks, or else a free port of rank 0."""
    first = peers[0]
    given: dict[str, int] = {peer.shared[ROOT]: peer.ranks.rank for peer in reversed(peers) if peer.shared.get(ROOT)}
    if not given:
        return f"[{first.address}]:{first.port}" if ":" in first.address else f"{first.address}:{first.port}"
    (root, rank), *others = sorted(given.items(), key=lambda item: item[1])
    if others:
        fault = f", but {others[0][0]} on rank {others[0][1]}"
    elif root.startswith(_LOOPBACK) and _spans_nodes(first.ranks):
        fault = ", which the other nodes cannot reach"
    elif root.endswith(f":{first.ranks.master_port}"):
        fault = ", but that port is MASTER_PORT"
    else:
        return root
    raise RendezvousError(
        f"{ROOT} is {root} on rank {rank}{fault}. Unset it, or give every rank the address of rank 0 and a free port."
    )


def efa_env(host: Host, ranks: Ranks) -> dict[str, str]:
    if not _spans_nodes(ranks) or "FI_PROVIDER" in host.env or not has_efa(host):
        return {}
    return {name: value for name, value in _EFA.items() if name not in host.env}


def _spans_nodes(ranks: Ranks) -> bool:
    return ranks.local_world_size is not None and ranks.local_world_size < ranks.world_size

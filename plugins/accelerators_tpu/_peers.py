"""The list of `host:port`, one per process, through which the runtimes of a job find each other."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from accelerators import Host, Peer, PlacementError, Ranks, RendezvousError

_HOSTNAME = "/proc/sys/kernel/hostname"


def parse_addresses(text: str, count: int) -> list[str] | None:
    """None unless the text lists that many different addresses."""
    addresses = [address.strip() for address in text.split(",")]
    ports = [re.fullmatch(r"\S+:([0-9]{1,5})", address) for address in addresses]
    sound = all(port and 0 < int(port[1]) < 2**16 for port in ports)
    return addresses if sound and len(addresses) == len(set(addresses)) == count else None


def addresses_in_force(variable: str, ranks: Ranks) -> list[str]:
    """The list at activation. There is none if the script skipped the rendezvous by starting a group itself."""
    if addresses := parse_addresses(os.environ.get(variable, ""), ranks.world_size):
        return addresses
    raise RendezvousError(
        f"The {ranks.world_size} ranks have not exchanged their TPU addresses. Start torch.distributed with "
        "device.init_process_group(), before anything else uses the device."
    )


def port_of(address: str) -> str:
    return address.rpartition(":")[2]


def refuse_presets(env: Mapping[str, str], faults: Mapping[str, str], ranks: Ranks) -> None:
    """`faults` says, for each variable that describes another job, what this job needs there."""
    if faults:
        found = "; ".join(f"{name}={env[name]!r:.120}, where it needs {need}" for name, need in faults.items())
        raise PlacementError(
            f"Variables that are already set would break this TPU job of world size {ranks.world_size}: {found}. "
            f"Run: unset {' '.join(faults)}"
        )


def offer(env: Mapping[str, str], shape_variable: str, addresses_variable: str, task: int | None) -> dict[str, Any]:
    """What a rank shares at the rendezvous, given its placement's variables."""
    return {"task": task, shape_variable: env.get(shape_variable), addresses_variable: env.get(addresses_variable)}


def host_name(host: Host) -> str:
    """The name by which the slice's other hosts know this one. Empty if it has none."""
    names = dict(enumerate(host.env.get("TPU_WORKER_HOSTNAMES", "").split(",")))
    worker = host.env.get("TPU_WORKER_ID", "").strip()
    listed = next((name.strip() for index, name in names.items() if str(index) == worker), "")
    return listed if len(names) > 1 and listed and ":" not in listed else (host.read(_HOSTNAME) or "").strip()


def bracketed_address(peer: Peer) -> str:
    return f"[{peer.address}]" if ":" in peer.address else peer.address


def address_without_colons(peer: Peer) -> str:
    """torch-tpu splits an entry at every colon, so a host that has an IPv6 address goes by its name."""
    if name := peer.shared["host"] if ":" in peer.address else peer.address:
        return str(name)
    raise PlacementError(
        f"Rank {peer.ranks.rank} has the IPv6 address {peer.address}, which torch-tpu cannot parse, and no host name. "
        "Set TPU_WORKER_HOSTNAMES and TPU_WORKER_ID on every host, or give MASTER_ADDR an IPv4 address."
    )


def agree_on_addresses(
    peers: Sequence[Peer], shape_variable: str, addresses_variable: str, host_of: Callable[[Peer], str]
) -> dict[str, str]:
    """The variable to set: each rank's host and free port, in task order. Nothing if the user gave a list."""
    first = peers[0].shared
    for peer in peers:
        for name in (shape_variable, addresses_variable):
            if peer.shared[name] != first[name]:
                raise PlacementError(
                    f"{name} comes to {first[name]!r:.120} on rank 0, but to {peer.shared[name]!r:.120} on rank "
                    f"{peer.ranks.rank}. Give every rank the same TPU variables."
                )
    if first[shape_variable] is None:
        return {}
    by_task = {peer.shared["task"]: peer for peer in peers}
    if missing := [task for task in range(len(peers)) if task not in by_task]:
        raise PlacementError(
            f"No rank is process {missing[0]} of the TPU slice. Start the same number of ranks on every host, give "
            "each host its own TPU_WORKER_ID, and unset CLOUD_TPU_TASK_ID."
        )
    if first[addresses_variable]:
        return {}
    one_host = len({peer.address for peer in peers}) == 1
    ordered = (by_task[task] for task in range(len(peers)))
    return {addresses_variable: ",".join(f"{'localhost' if one_host else host_of(p)}:{p.port}" for p in ordered)}

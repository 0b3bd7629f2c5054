"""The payloads that ranks post at the rendezvous, and the pure functions with which the leader validates them."""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from accelerators._utils.messages import list_ranks
from accelerators._utils.network import is_loopback
from accelerators.errors import PlacementError, RendezvousError
from accelerators.protocol import Peer, Ranks

Payload = dict[str, Any]
"""Has at least `rank`, `world_size`, `host` and `pid`."""


@dataclass(frozen=True)
class RoundResult:
    common: Any = None
    """The part that every rank reads."""
    answers: Sequence[Payload] = ()
    """A part for each rank, in rank order."""


def parse_object(content: bytes) -> dict[str, Any]:
    """A JSON object; an empty one for junk."""
    try:
        value = json.loads(content)
    except (ValueError, RecursionError):
        return {}
    return value if isinstance(value, dict) else {}


def parse_payloads(content: bytes) -> list[Payload]:
    """The payloads, one per line, in rank order and without junk."""
    kinds = {"rank": int, "world_size": int, "host": str, "pid": int}
    payloads = map(parse_object, filter(None, content.split(b"\n")))
    sound = (payload for payload in payloads if all(type(payload.get(name)) is kind for name, kind in kinds.items()))
    return sorted(sound, key=lambda payload: payload["rank"])


def validate_ranks(payloads: list[Payload], world_size: int) -> None:
    for payload in payloads:
        if payload["world_size"] != world_size:
            raise RendezvousError(
                f"Rank {payload['rank']} has a world size of {payload['world_size']}, but others have {world_size}. "
                "Give every rank the same."
            )
    for rank, claimants in _grouped(payloads, lambda payload: payload["rank"]).items():
        if len(claimants) > 1:
            who = " and ".join(f"pid {payload['pid']} on {payload['host']}" for payload in claimants[:8])
            raise RendezvousError(
                f"Two processes claim rank {rank}: {who}. Give each its own rank; "
                "if they belong to two jobs, give each job its own MASTER_PORT."
            )


def validate_arrivals(payloads: list[Payload]) -> RoundResult:
    """Check that all chose one device, and work out each rank's place on its host."""
    choices = _grouped(payloads, lambda payload: payload["device"])
    if len(choices) > 1:
        who = "; ".join(f"{device} on {_ranks_of(those)}" for device, those in choices.items())
        raise RendezvousError(
            f"The ranks chose different devices: {who}. Run `accelerators doctor` on those hosts, "
            "or set ACCELERATORS_DEVICE on every rank."
        )
    places = {
        payload["rank"]: {"local_rank": local_rank, "local_world_size": len(locals_), "node_rank": node_rank}
        for node_rank, locals_ in enumerate(_grouped(payloads, _host_of).values())
        for local_rank, payload in enumerate(locals_)
    }
    addresses = {payload["address"] for payload in payloads}
    outside = min((address for address in addresses if not is_loopback(address)), default=None)
    return RoundResult(
        {"outside": outside if len(addresses) > 1 else None}, [places[payload["rank"]] for payload in payloads]
    )


def validate_placements(agree: Callable[[Sequence[Peer]], Mapping[str, str]], payloads: list[Payload]) -> RoundResult:
    """Refuse two ranks on one device, and let the plugin choose the variables that all ranks set."""
    identified = [payload for payload in payloads if payload["unique_id"] is not None]
    for (_, unique_id), sharers in _grouped(
        identified, lambda payload: (_host_of(payload), payload["unique_id"])
    ).items():
        if len(sharers) > 1:
            raise PlacementError(
                f"The device {unique_id} on {sharers[0]['host']} was given to {_ranks_of(sharers)}. "
                "Start one rank per device, or make another device visible to each."
            )
    peers = [
        Peer(Ranks(**payload["ranks"]), payload["address"], payload["port"], payload["shared"]) for payload in payloads
    ]
    return RoundResult(dict(agree(peers)))


def order_ranks(payloads: list[Payload]) -> RoundResult:
    """The launcher's number for each of the backend's ranks, or nothing where the two are the same."""
    order = [payload["rank"] for payload in sorted(payloads, key=lambda payload: payload["backend_rank"])]
    return RoundResult(None if order == sorted(order) else order)


def _host_of(payload: Payload) -> tuple[str, str]:
    return payload["host"], payload["machine"]


def _ranks_of(payloads: list[Payload]) -> str:
    return f"rank{'s' * (len(payloads) > 1)} {list_ranks(payload['rank'] for payload in payloads)}"


def _grouped(payloads: list[Payload], key: Callable[[Payload], Hashable]) -> dict[Any, list[Payload]]:
    groups = defaultdict(list)
    for payload in payloads:
        groups[key(payload)].append(payload)
    return groups

"""The cards that ranks hand in at the meeting, and the pure functions that judge them."""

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

Card = dict[str, Any]
"""Has at least `rank`, `world_size`, `host` and `pid`."""


@dataclass(frozen=True)
class Verdict:
    common: Any = None
    """What every rank is told."""
    answers: Sequence[Card] = ()
    """What each rank alone is told, in rank order."""


def parse_object(content: bytes) -> dict[str, Any]:
    """A JSON object; an empty one for junk."""
    try:
        value = json.loads(content)
    except (ValueError, RecursionError):
        return {}
    return value if isinstance(value, dict) else {}


def parse_cards(content: bytes) -> list[Card]:
    """The cards, one per line, in rank order and without junk."""
    kinds = {"rank": int, "world_size": int, "host": str, "pid": int}
    cards = map(parse_object, filter(None, content.split(b"\n")))
    sound = (card for card in cards if all(type(card.get(name)) is kind for name, kind in kinds.items()))
    return sorted(sound, key=lambda card: card["rank"])


def check_roster(cards: list[Card], world_size: int) -> None:
    for card in cards:
        if card["world_size"] != world_size:
            raise RendezvousError(
                f"Rank {card['rank']} has a world size of {card['world_size']}, but others have {world_size}. "
                "Give every rank the same."
            )
    for rank, claimants in _grouped(cards, lambda card: card["rank"]).items():
        if len(claimants) > 1:
            who = " and ".join(f"pid {card['pid']} on {card['host']}" for card in claimants[:8])
            raise RendezvousError(
                f"Two processes claim rank {rank}: {who}. Give each its own rank; "
                "if they belong to two jobs, give each job its own MASTER_PORT."
            )


def judge_arrivals(cards: list[Card]) -> Verdict:
    """Check that all chose one device, and work out each rank's place on its host."""
    choices = _grouped(cards, lambda card: card["device"])
    if len(choices) > 1:
        who = "; ".join(f"{device} on {_ranks_of(those)}" for device, those in choices.items())
        raise RendezvousError(
            f"The ranks chose different devices: {who}. Run `accelerators doctor` on those hosts, "
            "or set ACCELERATORS_DEVICE on every rank."
        )
    places = {
        card["rank"]: {"local_rank": local_rank, "local_world_size": len(locals_), "node_rank": node_rank}
        for node_rank, locals_ in enumerate(_grouped(cards, _host_of).values())
        for local_rank, card in enumerate(locals_)
    }
    addresses = {card["address"] for card in cards}
    outside = min((address for address in addresses if not is_loopback(address)), default=None)
    return Verdict({"outside": outside if len(addresses) > 1 else None}, [places[card["rank"]] for card in cards])


def judge_placements(agree: Callable[[Sequence[Peer]], Mapping[str, str]], cards: list[Card]) -> Verdict:
    """Refuse two ranks on one device, and let the plugin settle its variables."""
    identified = [card for card in cards if card["unique_id"] is not None]
    for (_, unique_id), sharers in _grouped(identified, lambda card: (_host_of(card), card["unique_id"])).items():
        if len(sharers) > 1:
            raise PlacementError(
                f"The device {unique_id} on {sharers[0]['host']} was given to {_ranks_of(sharers)}. "
                "Start one rank per device, or make another device visible to each."
            )
    peers = [Peer(Ranks(**card["ranks"]), card["address"], card["port"], card["shared"]) for card in cards]
    return Verdict(dict(agree(peers)))


def _host_of(card: Card) -> tuple[str, str]:
    return card["host"], card["machine"]


def _ranks_of(cards: list[Card]) -> str:
    return f"rank{'s' * (len(cards) > 1)} {list_ranks(card['rank'] for card in cards)}"


def _grouped(cards: list[Card], key: Callable[[Card], Hashable]) -> dict[Any, list[Card]]:
    groups = defaultdict(list)
    for card in cards:
        groups[key(card)].append(card)
    return groups

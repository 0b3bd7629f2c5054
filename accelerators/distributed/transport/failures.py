"""Finding out which rank made a collective fail, since a backend's own error names a socket at best.

Each rank that sees a failure, or leaves because of an exception, adds a line under one key of the store. The ranks
that add none are the unresponsive ones.
"""

from __future__ import annotations

import json
from collections.abc import Collection, Sequence
from datetime import timedelta
from typing import Any

from accelerators._utils.messages import list_ranks
from accelerators._utils.timeouts import attempts, call_with_deadline
from accelerators.distributed.rendezvous.rounds import Rendezvous
from accelerators.distributed.rendezvous.store import GRACE
from accelerators.distributed.rendezvous.validation import parse_object

_SECONDS_TO_RESPOND = 2
_ALL_ALIVE = "Every rank is alive, so they may have made different calls; ACCELERATORS_DEBUG=1 checks device tensors."


def post_status(rendezvous: Rendezvous, rank: int, why_leaving: str | None) -> bool:
    """Record that this rank is alive, or why it leaves. Returns whether the store could be reached."""

    def post() -> bool:
        rendezvous.connection.add_line(_key(rendezvous), json.dumps({"rank": rank, "why": why_leaving}))
        return rendezvous.connection.store.check([_key(rendezvous)])  # Appending alone waits for no answer.

    try:
        return call_with_deadline(post, GRACE)
    except (RuntimeError, TimeoutError):
        return False


def find_leaver(rendezvous: Rendezvous, launcher_ranks: Sequence[int]) -> str | None:
    """The sentence on a rank that has left because of an exception, if there is one."""
    for status in _statuses(rendezvous):
        if status.get("why") and status["rank"] in range(len(launcher_ranks)):
            return f"Rank {_named(status['rank'], launcher_ranks)} {status['why']}".rstrip(".") + "."
    return None


def find_unresponsive_ranks(
    rendezvous: Rendezvous, members: Collection[int], launcher_ranks: Sequence[int], timeout: timedelta
) -> tuple[str, int]:
    """What happened to a collective of these ranks, and how many ranks may still read the store to learn it."""
    for _ in attempts(_SECONDS_TO_RESPOND):
        absent = set(members) - {status["rank"] for status in _statuses(rendezvous)}
        if leaver := find_leaver(rendezvous, launcher_ranks):
            return leaver, len(members)
        if not absent:
            return _ALL_ALIVE, len(members)
    launched = {launcher_ranks[rank] for rank in absent}
    also = f" (the launcher's {list_ranks(launched)})" if launched != absent else ""
    finding = (
        f"Not every rank took part; missing ranks: {list_ranks(absent)}{also}. They have exited, or did not reach it "
        f"within the timeout of {timeout.total_seconds():g} s: see their logs."
    )
    return finding, len(members) - len(absent)


def _statuses(rendezvous: Rendezvous) -> list[dict[str, Any]]:
    statuses = map(parse_object, rendezvous.connection.store.get(_key(rendezvous)).splitlines())
    return [status for status in statuses if type(status.get("rank")) is int]


def _named(rank: int, launcher_ranks: Sequence[int]) -> str:
    return str(rank) if launcher_ranks[rank] == rank else f"{rank} (the launcher's {launcher_ranks[rank]})"


def _key(rendezvous: Rendezvous) -> str:
    return f"{rendezvous.prefix}/status"

"""Finding out which rank made a collective fail, since a backend's own error names a socket at best.

Each rank that sees a failure, or leaves because of an exception, adds a line under one key of the store. The ranks
that add none are the unresponsive ones.
"""

from __future__ import annotations

import json
from collections.abc import Collection
from datetime import timedelta

from accelerators._utils.messages import list_ranks
from accelerators._utils.timeouts import attempts
from accelerators.distributed.rendezvous.rounds import Rendezvous
from accelerators.distributed.rendezvous.validation import parse_object

_SECONDS_TO_RESPOND = 2
_ALL_ALIVE = "Every rank is alive, so check that all make the same calls; ACCELERATORS_DEBUG=1 compares them."


def post_status(rendezvous: Rendezvous, rank: int, why_leaving: str | None) -> bool:
    """Record that this rank is alive, or why it leaves. Returns whether the store could be reached."""
    try:
        rendezvous.connection.add_line(_key(rendezvous), json.dumps({"rank": rank, "why": why_leaving}))
    except RuntimeError:
        return False
    return True


def find_unresponsive_ranks(rendezvous: Rendezvous, members: Collection[int], timeout: timedelta) -> tuple[str, int]:
    """What happened to a collective of these ranks, and how many ranks may still read the store to learn it."""
    for _ in attempts(_SECONDS_TO_RESPOND):
        statuses = [parse_object(line) for line in rendezvous.connection.store.get(_key(rendezvous)).splitlines()]
        absent = set(members) - {status["rank"] for status in statuses if type(status.get("rank")) is int}
        if leaver := next((status for status in statuses if status.get("why")), None):
            return f"Rank {leaver.get('rank')} {leaver['why']}".rstrip(".") + ".", len(members)
        if not absent:
            return _ALL_ALIVE, len(members)
    finding = (
        f"Not every rank took part; missing ranks: {list_ranks(absent)}. They have exited, or did not reach it "
        f"within the timeout of {timeout.total_seconds():g} s: see their logs."
    )
    return finding, len(members) - len(absent)


def _key(rendezvous: Rendezvous) -> str:
    return f"{rendezvous.prefix}/status"

"""The meeting: rounds in which every rank hands in a card and gets rank 0's verdict, or learns who failed.

All that travels is JSON. A rank makes a fixed number of store operations per round, so traffic grows linearly.
"""

from __future__ import annotations

import json
import os
import socket
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from accelerators._utils.messages import describe, list_ranks
from accelerators._utils.timeouts import attempts, call_with_deadline
from accelerators.distributed.rendezvous.store import CONNECT, GRACE, Venue
from accelerators.distributed.rendezvous.validation import Card, Verdict, check_roster, parse_cards, parse_object
from accelerators.errors import AcceleratorError, PlacementError, RendezvousError

_NOTICE = "accelerators/meeting"
_MOVED = json.dumps({"moved": True})

_attended: set[tuple[str, int]] = set()


class _Moved(Exception):
    """Rank 0 has opened a newer meeting than the one that this rank waited in."""


class Meeting:
    def __init__(self, venue: Venue, rank: int, world_size: int, job: str | None, seconds: float) -> None:
        self.venue = venue
        self.rank, self.world_size = rank, world_size
        self.prefix = ""
        """Begins every key of this meeting. It is random, so nothing that the store held before is in the way."""
        self._job, self._seconds = job, seconds
        self._round = 0
        self._chair = rank == 0 and not venue.port_taken
        self._signature = {"rank": rank, "world_size": world_size, "host": socket.gethostname(), "pid": os.getpid()}

    def join(self, card: Card, judge: Callable[[list[Card]], Verdict]) -> tuple[Any, Any]:
        """The first round. Returns the verdict's part for all and its part for this rank."""
        deadline = time.monotonic() + self._seconds
        while True:
            with self._store_errors():
                self._open() if self._chair else self._find(deadline)
            _attended.add((self.prefix, self.rank))
            with suppress(_Moved):
                return self.round("arrive", card, judge)

    def round(
        self,
        task: str,
        card: Card | None = None,
        judge: Callable[[list[Card]], Verdict] | None = None,
        seconds: float | None = None,
    ) -> tuple[Any, Any]:
        """Hand in a card, having done `task`, and wait until every rank has."""
        store, seconds = self.venue.store, seconds or self._seconds
        line = json.dumps((card or {}) | self._signature)
        with self._store_errors():
            self.venue.add_line(self._key("cards"), line)
            arrivals = store.add(self._key("count"), 1)
            if arrivals == self.world_size:
                store.set(self._key("full"), "{}")
            elif arrivals > self.world_size and not self.venue.outlives_workers:
                raise self._seat_taken()
            if not self._await("full" if self._chair else "verdict", seconds):
                self._hold_inquest(task, seconds)
            elif self._chair and not self._has_verdict():
                self._judge(judge)
            verdict = self._read_verdict()
            own = parse_object(store.get(self._key(f"answer/{self.rank}"))) if verdict.get("answers") else None
        self._round += 1
        return verdict.get("common"), own

    @contextmanager
    def reporting(self, task: str) -> Iterator[None]:
        """If the block raises, the other ranks get an error that says so in place of the next verdict."""
        try:
            yield
        except BaseException as error:
            self.withdraw(f"failed to {task}: {describe(error)}")
            self.leave()
            raise

    def raise_failure_of_others(self) -> None:
        """For a rank whose own error may only be the echo of one that another has reported."""
        with self._store_errors():
            if self._has_verdict():
                self._read_verdict()

    def withdraw(self, why: str) -> None:
        self._fail(RendezvousError(f"Rank {self.rank} on {self._signature['host']} {why}"))

    def leave(self, audience: int | None = None, tally: str = "left") -> None:
        """Count this rank as told. If the store ends with this process, stay until the others are, within reason."""
        with suppress(RuntimeError):
            told = self.venue.store.add(f"{self.prefix}/{tally}", 1)
            for _ in attempts(GRACE if self.venue.serving else 0):
                if not self.venue.serving or told >= (audience or self.world_size):
                    return
                told = self.venue.store.add(f"{self.prefix}/{tally}", 0)

    def _key(self, name: str, later: int = 0) -> str:
        return f"{self.prefix}/{self._round + later}/{name}"

    def _has_verdict(self) -> bool:
        return self.venue.store.check([self._key("verdict")])

    def _notice(self) -> dict[str, Any]:
        store = self.venue.store
        notice = parse_object(store.get(_NOTICE)) if store.check([_NOTICE]) else {}
        return notice if isinstance(notice.get("prefix"), str) and type(notice.get("world_size")) is int else {}

    def _open(self) -> None:
        earlier = self._notice()
        self.prefix = f"accelerators/{uuid.uuid4().hex}"
        self.venue.store.set(
            _NOTICE, json.dumps({"prefix": self.prefix, "world_size": self.world_size, "job": self._job})
        )
        if earlier:
            self.venue.store.compare_set(f"{earlier['prefix']}/0/verdict", "", _MOVED)

    def _find(self, deadline: float) -> None:
        """Wait for the notice of a meeting that is not one of an earlier group or attempt."""
        venue = self.venue
        for _ in attempts(0 if venue.port_taken else deadline - time.monotonic()):
            notice = self._notice()
            if not notice or (notice["prefix"], self.rank) in _attended:
                continue
            self.prefix = notice["prefix"]
            if not venue.outlives_workers:
                return self._check_notice(notice)
            if not self._has_verdict():
                return None
        if venue.port_taken:
            raise self._other_job()
        raise RendezvousError(
            f"Rank 0 did not come to {venue.where} within {self._seconds:g} s; missing ranks: 0. Check that it "
            "started and that no other job holds the port, or raise join_timeout."
        )

    def _check_notice(self, notice: dict[str, Any]) -> None:
        if notice.get("job") != self._job:
            raise self._other_job()
        if self._has_verdict():
            self._read_verdict()
            raise self._seat_taken()
        if notice["world_size"] != self.world_size:
            # Waiting for all would be waiting for a number that nobody agrees on.
            error = RendezvousError(
                f"Rank {self.rank} has a world size of {self.world_size}, but rank 0 has {notice['world_size']}. "
                f"Give every rank the same, and check that no other job uses {self.venue.where}."
            )
            self._fail(error, max(self.world_size, notice["world_size"]))
            self._read_verdict()
            raise error

    def _other_job(self) -> RendezvousError:
        return RendezvousError(f"The port {self.venue.where} is in use by another job. Set MASTER_PORT to a free one.")

    def _seat_taken(self) -> RendezvousError:
        return RendezvousError(
            f"The port {self.venue.where} is in use by a job that already has all its ranks. Either two processes "
            f"claim rank {self.rank}, or it is another job and MASTER_PORT must be set to a free port."
        )

    def _await(self, name: str, seconds: float) -> bool:
        """Whether the key appeared in time. A failure sets every key that a rank can be waiting for."""
        store, key = self.venue.store, self._key(name)
        try:
            call_with_deadline(lambda: store.wait([key], timedelta(seconds=seconds + GRACE)), seconds)
        except TimeoutError:
            return False
        except (KeyboardInterrupt, SystemExit):
            self.withdraw("was interrupted.")
            self.leave(self._arrivals())
            raise
        return True

    def _arrivals(self) -> int:
        with suppress(RuntimeError):
            return self.venue.store.add(f"{self.prefix}/0/count", 0)
        return 1

    def _judge(self, judge: Callable[[list[Card]], Verdict] | None) -> None:
        store = self.venue.store
        try:
            cards = parse_cards(store.get(self._key("cards")))
            check_roster(cards, self.world_size)
            if len(cards) != self.world_size:
                raise ValueError("some cards are unreadable")
            verdict = judge(cards) if judge else Verdict()
            published = json.dumps({"common": verdict.common, "answers": bool(verdict.answers)})
        except AcceleratorError as error:
            return self._fail(error)
        except Exception as error:
            return self._fail(RendezvousError(f"Rank 0 could not settle the meeting: {describe(error)}"))
        for rank, answer in enumerate(verdict.answers):
            store.set(self._key(f"answer/{rank}"), json.dumps(answer))
        store.compare_set(self._key("verdict"), "", published)
        return None

    def _hold_inquest(self, task: str, seconds: float) -> None:
        """The first rank to run out of time finds out who is missing, for all."""
        store = call_with_deadline(self.venue.reconnect, CONNECT)
        if store.add(self._key("inquest"), 1) > 1:
            store.wait([self._key("verdict")], timedelta(seconds=CONNECT))
            return
        cards = parse_cards(store.get(self._key("cards")))
        missing = set(range(self.world_size)) - {card["rank"] for card in cards}
        try:
            check_roster(cards, self.world_size)
            raise RendezvousError(
                f"Not every rank managed to {task} within {seconds:g} s; missing ranks: {list_ranks(missing or [0])}. "
                "They have died, are stuck or never started: see their logs, or allow more time."
            )
        except RendezvousError as error:
            self._fail(error, len(cards), store)

    def _fail(self, error: AcceleratorError, audience: int | None = None, store: dist.Store | None = None) -> None:
        verdict = json.dumps({"error": str(error), "type": type(error).__name__, "audience": audience})
        with suppress(RuntimeError, TimeoutError):
            store = store or call_with_deadline(self.venue.reconnect, CONNECT)
            # The next round too, in case this one's verdict was given a moment ago.
            for later in (0, 1):
                store.compare_set(self._key("verdict", later), "", verdict)
                store.set(self._key("full", later), "{}")

    def _read_verdict(self) -> dict[str, Any]:
        verdict = parse_object(self.venue.store.get(self._key("verdict")))
        if verdict.get("moved") and self._round == 0:
            raise _Moved
        if "common" not in verdict:
            audience = verdict.get("audience")
            self.leave(audience if type(audience) is int else None)
            kind = PlacementError if verdict.get("type") == "PlacementError" else RendezvousError
            raise kind(verdict.get("error", f"Something else wrote into the store at {self.venue.where}."))
        return verdict

    @contextmanager
    def _store_errors(self) -> Iterator[None]:
        try:
            yield
        except (RuntimeError, TimeoutError) as error:
            owner = "the launcher" if self.venue.outlives_workers else "rank 0"
            raise RendezvousError(
                f"Lost the store at {self.venue.where}: {owner}, which serves it, has exited or cannot be reached. "
                "See its log."
            ) from error

"""A group's connections to the other ranks, and finding out why one broke."""

from __future__ import annotations

import json
from contextlib import suppress
from datetime import timedelta
from typing import TYPE_CHECKING

import torch.distributed as dist

from accelerators._utils.messages import list_ranks
from accelerators._utils.timeouts import attempts
from accelerators.distributed.rendezvous.rounds import Meeting
from accelerators.distributed.rendezvous.validation import parse_object
from accelerators.distributed.transport.communicator import SideWire, Wire, WireError, sever
from accelerators.dtypes import DTypePolicy
from accelerators.errors import CollectiveError, RendezvousError

if TYPE_CHECKING:
    from accelerators._interfaces.driver import Driver

_ROLL_CALL_SECONDS = 2
_ALL_ALIVE = "Every rank is alive, so check that all make the same calls; ACCELERATORS_DEBUG=1 compares them."


class Links:
    def __init__(self, device: Driver, meeting: Meeting, timeout: timedelta, adopted: bool) -> None:
        self.adopted = adopted
        self.device_wire = Wire(device.dtypes)
        self._meeting, self._timeout = meeting, timeout
        self.owns_gloo = not adopted and device.distributed_backend == "gloo"
        self._host_wire = Wire(DTypePolicy()) if self.owns_gloo else None
        self._roll = f"{meeting.prefix}/roll"

    @property
    def host_wire(self) -> Wire:
        """Between the hosts' processors. Connected at first use, since gloo connects every rank to every other."""
        if self._host_wire is None:
            meeting = self._meeting
            try:
                meeting.round("reach the collective", seconds=self._timeout.total_seconds())
            except RendezvousError as error:
                raise WireError from error
            self._host_wire = SideWire(dist.PrefixStore(f"{meeting.prefix}/host", meeting.venue.store), self._timeout)
        return self._host_wire

    def abandon(self, why: str) -> None:
        """Tell the other ranks why this one is leaving, and wake those that wait for it."""
        if self._meeting.world_size > 1 and self._answer_roll(why):
            self._meeting.withdraw(why)
            self._sever()
            self._meeting.leave()

    def explain(self, collective: str, error: WireError) -> CollectiveError:
        """Hold a roll call, since a backend's own error names a socket at best."""
        cause = error.__cause__
        if isinstance(cause, RendezvousError):
            return CollectiveError(f"{collective} failed. {cause}")
        owner = "The launcher" if self._meeting.venue.outlives_workers else "Rank 0"
        finding = f"{owner} has exited or cannot be reached: see its log."
        answered = self._answer_roll(None)
        self._sever()
        if answered:
            with suppress(RuntimeError):
                finding, audience = self._call_roll()
                self._meeting.leave(audience)
        return CollectiveError(f"{collective} failed. {finding} The backend said: {str(cause).strip()[:400]}")

    def release(self) -> None:
        self._host_wire = None

    def _answer_roll(self, why: str | None) -> bool:
        try:
            self._meeting.venue.add_line(self._roll, json.dumps({"rank": self.device_wire.rank, "why": why}))
        except RuntimeError:
            return False
        return True

    def _call_roll(self) -> tuple[str, int]:
        """What happened, and how many ranks may still want to hear it."""
        everyone = set(range(self._meeting.world_size))
        for _ in attempts(_ROLL_CALL_SECONDS):
            answers = [parse_object(line) for line in self._meeting.venue.store.get(self._roll).splitlines()]
            absent = everyone - {answer["rank"] for answer in answers if type(answer.get("rank")) is int}
            if leaver := next((answer for answer in answers if answer.get("why")), None):
                return f"Rank {leaver.get('rank')} {leaver['why']}".rstrip(".") + ".", len(everyone)
            if not absent:
                return _ALL_ALIVE, len(everyone)
        finding = (
            f"Not every rank took part; missing ranks: {list_ranks(absent)}. They have exited, or did not reach it "
            f"within the timeout of {self._timeout.total_seconds():g} s: see their logs."
        )
        return finding, len(everyone - absent)

    def _sever(self) -> None:
        if isinstance(self._host_wire, SideWire):
            sever(self._host_wire.gloo)
        elif self.owns_gloo:
            sever(dist.group.WORLD)

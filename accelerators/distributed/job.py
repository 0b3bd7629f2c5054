"""`Job`: the lifetime of the default group, and the connections and the failure that all its groups share."""

from __future__ import annotations

import atexit
import os
import sys
import threading
import weakref
from collections.abc import Callable, Collection, Sequence
from contextlib import ExitStack, suppress
from datetime import timedelta
from typing import cast

import torch.distributed as dist

from accelerators._interfaces.driver import Driver
from accelerators._utils.log import logger
from accelerators._utils.messages import describe
from accelerators.distributed.rendezvous.rounds import Rendezvous
from accelerators.distributed.transport import failures
from accelerators.distributed.transport.communicator import BackendError, Communicator, GlooCommunicator, abort_gloo
from accelerators.dtypes import DTypePolicy
from accelerators.errors import CollectiveError, RendezvousError
from accelerators.protocol import Ranks


class Job:
    def __init__(self, device: Driver, ranks: Ranks, rendezvous: Rendezvous, timeout: timedelta, adopted: bool) -> None:
        self.device, self.ranks, self.timeout = device, ranks, timeout
        self.rank, self.world_size = dist.get_rank(), dist.get_world_size()
        self.process_group = cast(dist.ProcessGroup, dist.group.WORLD)
        self.failure: CollectiveError | None = None
        self.owns_gloo = not adopted and device.distributed_backend == "gloo"
        self._rendezvous, self._adopted = rendezvous, adopted
        self._pid = os.getpid()
        self._closed = False
        self._failing = threading.RLock()
        self._before_close = ExitStack()
        self._host_channels: weakref.WeakSet[GlooCommunicator] = weakref.WeakSet()
        self._gloo_groups = [self.process_group] if self.owns_gloo else []
        atexit.register(self._close_at_exit)
        logger.info("Rank %d of %d runs on %s (%s).", self.rank, self.world_size, device.name, device.torch_device)

    def is_open(self) -> bool:
        return not self._closed and os.getpid() == self._pid and dist.group.WORLD is self.process_group

    def require_usable(self, collective: str, group_is_closed: bool) -> None:
        if group_is_closed or not self.is_open():
            state = "closed" if os.getpid() == self._pid else "its parent process's"
            raise CollectiveError(
                f"{collective} was called on a group that is {state}. Call init_process_group() or split() again."
            )
        if self.failure:
            raise CollectiveError(f"{collective} was called on a group that has failed. {self.failure}")

    def store(self, name: str) -> dist.Store:
        """A part of the rendezvous store that nothing else uses."""
        return dist.PrefixStore(f"{self._rendezvous.prefix}/{name}", self._rendezvous.connection.store)

    def await_all_ranks(self) -> None:
        """A barrier that needs no channel, and that ends with the cause if a rank has failed."""
        try:
            self._rendezvous.round("reach the collective", seconds=self.timeout.total_seconds())
        except RendezvousError as error:
            raise BackendError from error

    def connect_hosts(self, name: str, members: Sequence[int], timeout: timedelta | None = None) -> Communicator:
        """A new channel between the hosts of these ranks. It blocks until all of them call this with that name."""
        if len(members) == 1:
            return Communicator(DTypePolicy())
        store = self.store(f"host/{name}")
        channel = GlooCommunicator(store, members.index(self.rank), len(members), timeout or self.timeout)
        self._host_channels.add(channel)
        return channel

    def new_group(self, siblings: Sequence[Sequence[int]]) -> dist.ProcessGroup:
        """This rank's process group among these, which together hold every rank."""
        if self.world_size == 1:
            return self.process_group
        made = self.device.new_group(siblings, self.timeout)
        if self.owns_gloo:
            self._gloo_groups.append(made)
        return made

    def fail(self, collective: str, members: Collection[int], error: BackendError) -> CollectiveError:
        """Find out why a collective of these ranks failed. No group of the job can be used afterwards."""
        with self._failing:
            if self.failure is None:
                self.failure = CollectiveError(f"{collective} failed. {self._explain(members, error.__cause__)}")
                logger.debug("%s", self.failure)
            return self.failure

    def abort(self, error: CollectiveError) -> CollectiveError:
        """Make every rank's collectives fail, because going on would mix up their data."""
        with self._failing:
            if self.failure is None:
                self.failure = error
                self._abandon(f"stopped the group: {error}")
        return error

    def on_close(self, callback: Callable[[], object]) -> None:
        """Call this while the channels are still open. If it raises, closing goes on and then raises that error."""
        self._before_close.callback(callback)

    def close(self, error: BaseException | None = None) -> None:
        """`error` is the exception with which this rank leaves, which the other ranks are told of."""
        atexit.unregister(self._close_at_exit)
        if os.getpid() != self._pid:
            return
        try:
            self._before_close.close()
        finally:
            was_open, self._closed = self.is_open(), True
            if was_open:
                if error is not None and self.failure is None:
                    self._abandon(f"left the group with {describe(error)}")
                if not self._adopted:
                    self.device.stop_backend(failed=error is not None or self.failure is not None)
                logger.info("Rank %d has closed its group.", self.rank)
            # gloo closes a connection when its last reference goes, which tells a rank that still waits for this one.
            self._gloo_groups.clear()
            for channel in list(self._host_channels):
                channel.gloo = None

    def _close_at_exit(self) -> None:
        self.close(None if hasattr(sys, "ps1") else getattr(sys, "last_value", None))

    def _abandon(self, why: str) -> None:
        """Tell the other ranks why this one leaves, and wake those that wait for it."""
        if self.world_size > 1 and failures.post_status(self._rendezvous, self.rank, why):
            self._rendezvous.withdraw(why)
            self._abort_channels()
            self._rendezvous.leave()

    def _explain(self, members: Collection[int], cause: BaseException | None) -> str:
        if isinstance(cause, RendezvousError):
            return str(cause)
        owner = "The launcher" if self._rendezvous.connection.outlives_workers else "Rank 0"
        finding = f"{owner} has exited or cannot be reached: see its log."
        store_is_up = failures.post_status(self._rendezvous, self.rank, None)
        self._abort_channels()
        if store_is_up:
            with suppress(RuntimeError):
                finding, readers = failures.find_unresponsive_ranks(self._rendezvous, members, self.timeout)
                self._rendezvous.leave(readers)
        return f"{finding} The backend said: {str(cause).strip()[:400]}"

    def _abort_channels(self) -> None:
        for gloo in filter(None, [*(channel.gloo for channel in list(self._host_channels)), *self._gloo_groups]):
            abort_gloo(gloo)

"""A vote at every step, of which all ranks learn the outcome at the next step, so that they seldom wait."""

from __future__ import annotations

import ctypes
import mmap
import os
import sys
import tempfile
from contextlib import suppress
from typing import Protocol

import torch

from accelerators._utils.timeouts import attempts
from accelerators.distributed.collectives import objects
from accelerators.distributed.transport.communicator import BackendError, Communicator, Pending

_SHARED_FOLDER = "/dev/shm"


class Vote(Protocol):
    def __call__(self, yes: bool) -> bool:
        """Whether any rank said yes at an earlier call."""

    def close(self) -> None: ...


def start_votes(channel: Communicator, seconds: float) -> Vote:
    """A collective. `channel` must serve nothing else, and a rank waits so many seconds for another."""
    return _in_shared_memory(channel, seconds) or _OverGloo(channel)


class _OverGloo:
    """Each call reads the reduction that the last call started, and starts the next."""

    def __init__(self, channel: Communicator) -> None:
        self._channel, self._carried = channel, False
        self._pending: Pending | None = None
        with torch.inference_mode(False):
            self._tensor = torch.zeros(1, dtype=torch.uint8, device="cpu")
        # Indexing the tensor would cost as much as the rest of the call.
        self._byte = ctypes.c_uint8.from_address(self._tensor.data_ptr())

    def __call__(self, yes: bool) -> bool:
        if self._pending:
            pending, self._pending = self._pending, None
            pending.wait()
            self._carried = bool(self._byte.value)
        if not self._carried:
            self._byte.value = yes
            self._pending = self._channel.start_reduce(self._tensor, "max")
        return self._carried

    def close(self) -> None:
        pass


class _InSharedMemory:
    """For ranks on one host, where waking gloo's threads would take a core from the training.

    Each rank has one word, with the number of its latest call, or minus the number of the call at which it said yes.
    It also holds a lock on one byte of the file, which the system releases if it dies.
    """

    def __init__(self, path: str, rank: int, size: int, seconds: float) -> None:
        import fcntl

        self._rank, self._seconds, self._calls = rank, seconds, 0
        self._file = open(path, "r+b")  # noqa: SIM115
        fcntl.lockf(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, rank)
        self._words = memoryview(mmap.mmap(self._file.fileno(), 8 * size)).cast("q")

    def __call__(self, yes: bool) -> bool:
        words, previous = self._words, self._calls
        self._calls += 1
        if words[self._rank] >= 0:
            words[self._rank] = -self._calls if yes else self._calls
        if min(words) >= previous:
            return False
        for _ in attempts(self._seconds):
            seen = words.tolist()
            if any(-previous <= word < 0 for word in seen):
                return True
            if not (behind := [rank for rank, word in enumerate(seen) if 0 <= word < previous]):
                return False
            if self._has_left(behind[0]) and words[behind[0]] == seen[behind[0]]:
                break
        raise BackendError from RuntimeError(f"the group's rank {behind[0]} did not make call {previous}")

    def close(self) -> None:
        self._file.close()

    def _has_left(self, rank: int) -> bool:
        import fcntl

        with suppress(OSError):
            fcntl.lockf(self._file, fcntl.LOCK_SH | fcntl.LOCK_NB, 1, rank)
            return True
        return False


def _in_shared_memory(channel: Communicator, seconds: float) -> Vote | None:
    """None unless every rank finds the file that rank 0 has made."""
    path, vote = None, None
    if channel.rank == 0 and sys.platform == "linux":
        with suppress(OSError), tempfile.NamedTemporaryFile(dir=_SHARED_FOLDER, delete=False) as file:
            path = file.name
            file.write(bytes(8 * channel.size))
    try:
        if shared := objects.broadcast(channel, path, 0):
            with suppress(OSError, ValueError):
                vote = _InSharedMemory(shared, channel.rank, channel.size, seconds)
        if objects.first_failure(channel, None if vote else "no file") and vote:
            vote.close()
            return None
        return vote
    finally:
        if path:
            os.unlink(path)

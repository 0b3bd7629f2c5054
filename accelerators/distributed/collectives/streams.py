"""A pickle as a file that is sent in chunks, so that a large object needs little more memory than its copies."""

from __future__ import annotations

import io
from collections import deque
from collections.abc import Callable
from typing import Any

import torch

CHUNK_BYTES = 2**23


class Outgoing:
    """A file for a pickler to write to. It lets go of each piece once that has been taken."""

    def __init__(self) -> None:
        self.size = 0
        self._pieces: deque[memoryview] = deque()

    def write(self, data: Any, /) -> None:
        # A pickler hands over large bytes and buffers as they are, so they are not copied here.
        piece = data.raw() if hasattr(data, "raw") else memoryview(data)
        self.size += len(piece)
        self._pieces.append(piece)

    def take(self, count: int) -> torch.Tensor:
        """The next bytes, and zeros past the end."""
        chunk, filled = bytearray(count), 0
        while filled < count and self._pieces:
            piece = self._pieces.popleft()
            used = min(len(piece), count - filled)
            chunk[filled : filled + used] = piece[:used]
            filled += used
            if used < len(piece):
                self._pieces.appendleft(piece[used:])
        return torch.frombuffer(chunk, dtype=torch.uint8)


class Incoming(io.RawIOBase):
    """A file of `size` bytes, which `receive` fetches a chunk at a time."""

    def __init__(self, size: int, receive: Callable[[int], torch.Tensor]) -> None:
        self._left, self._receive = size, receive
        self._chunk = torch.empty(0, dtype=torch.uint8, device="cpu")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if not len(self._chunk) and self._left:
            self._fetch()
        if count := min(len(buffer), len(self._chunk)):
            torch.frombuffer(buffer, dtype=torch.uint8, count=count).copy_(self._chunk[:count])
            self._chunk = self._chunk[count:] if count < len(self._chunk) else self._chunk.new_empty(0)
        return count

    def discard_rest(self) -> None:
        while self._left:
            self._fetch()

    def _fetch(self) -> None:
        count = min(self._left, CHUNK_BYTES)
        self._left -= count
        self._chunk = self._receive(count)

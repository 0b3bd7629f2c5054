"""Host tensors and Python numbers as the bytes of one buffer, which keeps every bit of every dtype."""

from __future__ import annotations

import math
import struct
from collections.abc import Sequence

import torch

from accelerators.distributed.collectives.flat_tree import FlatTree
from accelerators.distributed.collectives.scalars import Number

Shapes = dict[str, Sequence[int]]

_ALIGNMENT = 16
_NUMBER_BYTES = 9
_CODES = {bool: "?", int: "q", float: "d"}


class BufferLayout:
    """The layout of one rank's buffer: the tree's numbers, then its host tensors."""

    def __init__(self, tree: FlatTree, tensors: dict[str, torch.Tensor], shapes: Shapes) -> None:
        self._tree, self._tensors, self._shapes = tree, tensors, shapes
        self._header_size = end = _NUMBER_BYTES * len(tree.numbers)
        self._spans = {}
        for path, tensor in tensors.items():
            start = end + -end % _ALIGNMENT
            end = start + math.prod(shapes[path]) * tensor.element_size()
            self._spans[path] = slice(start, end)
        self.size = end + -end % _ALIGNMENT

    def pack(self, size: int) -> torch.Tensor:
        header = b"".join(map(_pack_number, self._tree.numbers.values()))
        buffer = torch.zeros(size, dtype=torch.uint8, device="cpu")
        if header:
            buffer[: len(header)] = torch.frombuffer(bytearray(header), dtype=torch.uint8)
        for path, tensor in self._tensors.items():
            self.tensor(buffer, path).copy_(tensor)
        return buffer

    def numbers(self, buffer: torch.Tensor) -> dict[str, Number | None]:
        """None stands for an int beyond 64 bits."""
        content = bytes(buffer[: self._header_size].tolist())
        starts = range(0, len(content), _NUMBER_BYTES)
        return {path: _unpack_number(content, start) for path, start in zip(self._tree.numbers, starts, strict=True)}

    def tensor(self, buffer: torch.Tensor, path: str) -> torch.Tensor:
        """A view into the buffer."""
        return buffer[self._spans[path]].view(self._tensors[path].dtype).view(tuple(self._shapes[path]))


def _pack_number(number: Number) -> bytes:
    code = _CODES[type(number)]
    try:
        return (code.encode() + struct.pack(f"<{code}", number)).ljust(_NUMBER_BYTES, b"\0")
    except struct.error:
        return bytes(_NUMBER_BYTES)


def _unpack_number(content: bytes, start: int) -> Number | None:
    return struct.unpack_from(f"<{content[start]:c}", content, start + 1)[0] if content[start] else None

"""Noticing batch shapes that make a device compile again and again."""

from __future__ import annotations

import warnings
from collections import deque
from typing import Any

import torch

from accelerators._utils.tree import Path, map_leaves, show
from accelerators.errors import RecompileWarning
from accelerators.protocol import Group

_MOST_SHAPES = 4  # Padding to a few lengths is sound.
_STEPS_COMPARED = 32
_REMEDY = "Pad every batch to one shape, or to the same few on all ranks, in the collate function."

_Shapes = dict[Path, tuple[int, ...]]


class ShapeWatch:
    """Gives one `RecompileWarning` at most."""

    def __init__(self, device_name: str, group: Group | None) -> None:
        self._name, self._group = device_name, group
        self._seen: dict[Path, list[tuple[int, ...]]] = {}
        self._recent: deque[_Shapes] = deque(maxlen=_STEPS_COMPARED)
        self._warning: str | None = None
        self._steps = 0

    def start_loop(self) -> None:
        self._steps = 0
        self._recent.clear()

    def see(self, batch: Any) -> None:
        self._steps += 1
        if self._warning is None:
            shapes: _Shapes = {}

            def note(leaf: Any, path: Path) -> None:
                if isinstance(leaf, torch.Tensor) and not leaf.is_nested:
                    shapes[path] = tuple(leaf.shape)

            map_leaves(note, batch, "batch", torch.Tensor)
            self._recent.append(shapes)
            self._count(shapes)
        # Ever more rarely, since it makes the hosts wait for each other. One rank alone may look at a first batch.
        if self._steps > 1 and self._steps.bit_count() == 1:
            self.compare_ranks()

    def compare_ranks(self) -> None:
        if self._group is None:
            return
        found, histories = zip(*self._group.all_gather_object((self._warning, list(self._recent))), strict=True)
        self._recent.clear()
        if message := next(filter(None, found), None) or self._difference(histories):
            self._group = None
            self._warn(message)

    def _count(self, shapes: _Shapes) -> None:
        for path, shape in shapes.items():
            known = self._seen.setdefault(path, [])
            if shape not in known:
                known.append(shape)
                if len(known) > _MOST_SHAPES:
                    self._warn(
                        f"{show(path)} has had the shapes {', '.join(map(str, known))}, and {self._name} compiles "
                        f"again for each. {_REMEDY}"
                    )

    def _difference(self, histories: tuple[list[_Shapes], ...]) -> str | None:
        for first, *others in zip(*histories, strict=False):
            for rank, other in enumerate(others, 1):
                for path in first:
                    if first[path] != other.get(path):
                        return (
                            f"{show(path)} has the shape {first[path]} on rank 0 and {other.get(path)} on rank {rank} "
                            f"in one step, so {self._name} compiles another program for each. {_REMEDY}"
                        )
        return None

    def _warn(self, message: str) -> None:
        if self._warning is None:
            self._warning = message
            warnings.warn(message, RecompileWarning, stacklevel=1)

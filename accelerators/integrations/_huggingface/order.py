"""Changing what one loop of a `DataLoader` reads: starting it at a later sample, or repeating its shuffle."""

from __future__ import annotations

import copy
import itertools
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from accelerate.data_loader import IterableDatasetShard
from torch.utils.data import (
    BatchSampler,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
)

RANDOM_SAMPLERS = (RandomSampler, SubsetRandomSampler, WeightedRandomSampler)


def batches_of(loader: Any) -> Any:
    """The user's batch sampler, inside those that Accelerate has put around it. None if there is none."""
    batches = loader.sampler if isinstance(loader.sampler, BatchSampler) else loader.batch_sampler
    while hasattr(batches, "batch_sampler"):
        batches = batches.batch_sampler
    return batches._whole if isinstance(batches, _Rest) else batches


def sampler_of(loader: Any) -> Any:
    batches = batches_of(loader)
    return loader.sampler if batches is None else getattr(batches, "sampler", batches)


def without_samples(loader: Any, count: int, *, reads_all: bool) -> AbstractContextManager[None] | None:
    """A block in which the loader leaves out the job's first samples. None if their order may depend on the batches.

    Args:
        loader: The `DataLoader` inside a prepared loader.
        count: How many, over all ranks.
        reads_all: Whether it reads the samples of all ranks, as with one rank or a dispatcher.
    """
    data, batches = loader.dataset, batches_of(loader)
    if not isinstance(data, IterableDataset):
        is_plain = getattr(type(batches), "__iter__", None) is BatchSampler.__iter__
        is_known = is_plain and isinstance(batches.sampler, (SequentialSampler, *RANDOM_SAMPLERS))
        is_whole = reads_all or batches not in (loader.sampler, loader.batch_sampler)
        return without_first(batches, "sampler", count) if is_known and is_whole else None
    # Several workers take turns by batches, and a persistent one would keep the shortened stream.
    if loader.num_workers > 1 or loader.persistent_workers:
        return None
    if isinstance(data, IterableDatasetShard):
        return without_first(data, "dataset", count)
    return without_first(loader, "dataset", count) if reads_all else None


def without_first(owner: Any, name: str, count: int) -> AbstractContextManager[None]:
    """A block in which that iterable attribute lacks its first items."""
    return replaced(owner, name, _Rest(getattr(owner, name), count))


class _Rest:
    def __init__(self, whole: Any, start: int) -> None:
        self._whole, self._start = whole, start

    def __iter__(self) -> Iterator[Any]:
        return itertools.islice(self._whole, self._start, None)

    def __len__(self) -> int:
        return max(len(self._whole) - self._start, 0)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):  # As pickle asks for, before there is a `_whole`.
            raise AttributeError(name)
        return getattr(self._whole, name)


class GlobalShuffle:
    """Records or repeats the order that one loop draws from torch's global generator.

    Attributes:
        state: That generator's state just before the draw. If it is given, the draw is repeated.
    """

    def __init__(self, loader: Any, state: torch.Tensor | None) -> None:
        self._loader, self._sampler, self.state = loader, sampler_of(loader), state

    @contextmanager
    def starting(self) -> Iterator[None]:
        """Read the loop's first batch in this block. Repeating a draw changes the global generator."""
        owner = self._loader if (batches := batches_of(self._loader)) is None else batches
        if isinstance(self._loader.dataset, IterableDataset) or "sampler" not in vars(owner):
            self._before_draw()
            yield
            return
        # Whether a loader first draws a seed for its workers depends on whether they persist, so watch the sampler.
        with replaced(owner, "sampler", self):
            yield

    def __iter__(self) -> Iterator[Any]:
        sampler = self._sampler
        if self.state is not None and type(sampler) in RANDOM_SAMPLERS:
            sampler = copy.copy(sampler)
            sampler.generator = None  # Accelerate has given it one, if the job now has several ranks.
        self._before_draw()
        yield from sampler

    def __len__(self) -> int:
        return len(self._sampler)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._sampler, name)

    def _before_draw(self) -> None:
        if self.state is None:
            self.state = torch.get_rng_state()
        else:
            torch.set_rng_state(self.state.cpu())


@contextmanager
def replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    """A block in which that attribute has another value."""
    # Through vars(), since a DataLoader refuses such assignments.
    original, vars(owner)[name] = vars(owner)[name], value
    try:
        yield
    finally:
        vars(owner)[name] = original

"""A run's place in its data: reading it from a checkpoint, and starting a loader there."""

from __future__ import annotations

import itertools
import math
import pickletools
import zipfile
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from accelerate.data_loader import BatchSamplerShard
from torch.utils.data import IterableDataset
from transformers.trainer_pt_utils import LengthGroupedSampler
from transformers.trainer_utils import has_length

from accelerators.integrations._huggingface.loaders import DeviceLoader
from accelerators.integrations._huggingface.order import (
    batches_of,
    replaced,
    sampler_of,
    without_first,
    without_samples,
)

KEY = "DataPosition"
"""Our entry among the callbacks' states in trainer_state.json."""


@dataclass
class Place:
    """How far a run has come, and with which sizes."""

    batch_size: int
    accumulation: int
    ranks: int
    """Those that each read a batch of that size."""
    step: int = 0
    epoch: int = 0
    samples: int = 0
    """Of this epoch."""
    grouped_by: int | None = None
    """The size by which this epoch's samples were grouped by length, if it is that of an earlier run."""

    @property
    def grouping(self) -> int:
        return self.grouped_by or self.batch_size * self.accumulation

    @property
    def rows(self) -> int:
        return self.batch_size * self.ranks

    def begin(self, epoch: int) -> None:
        self.epoch, self.samples, self.grouped_by = epoch, 0, None


def inferred(state: dict[str, Any], arguments: Path, args: Any, loader: Any, now: Place) -> Place | None:
    """The place of a checkpoint without our record, from its share of an epoch. None leaves it to `Trainer`."""
    names = ("per_device_train_batch_size", "gradient_accumulation_steps", "num_processes", "_n_gpu")
    found = _pickled_integers(arguments, names)
    if not found.keys() >= set(names[:2]):
        return None
    ranks = 1 if args.accelerator_config.split_batches else found.get("num_processes", 1)
    size = state["train_batch_size"] if args.auto_find_batch_size else found[names[0]] * (found.get("_n_gpu") or 1)
    place = Place(size, found[names[1]], ranks, state["global_step"])
    data = getattr(loader, "dataset", None)
    if not has_length(loader):
        batches = state["max_steps"] * place.accumulation
    elif place.rows * place.accumulation == now.rows * now.accumulation:
        return None
    elif place.rows == now.rows or not has_length(data):
        batches = math.ceil(len(loader) * now.rows / place.rows)
    else:
        batches = (math.floor if args.dataloader_drop_last else math.ceil)(len(data) / place.rows)
    epoch, share = divmod(state["epoch"] or 0, 1)
    place.epoch, place.samples = int(epoch), round(share * batches) * place.rows
    return place


def recorded(state: dict[str, Any]) -> Place | None:
    record = (state.get("stateful_callbacks") or {}).get(KEY)
    # A plain Trainer passes on the record of the checkpoint from which it resumed.
    return Place(**record) if record and record["step"] == state["global_step"] else None


def _pickled_integers(path: Path, names: tuple[str, ...]) -> dict[str, int]:
    """Attributes of an object that `torch.save` wrote. The pickle is only scanned, since loading it would run code."""
    if not zipfile.is_zipfile(path):
        return {}
    with zipfile.ZipFile(path) as archive:
        pickled = archive.read(next(name for name in archive.namelist() if name.endswith("/data.pkl")))
    values = [value for code, value, _ in pickletools.genops(pickled) if not code.name.endswith("PUT")]
    pairs = itertools.pairwise(values)
    return {name: value for name, value in pairs if isinstance(name, str) and name in names and isinstance(value, int)}


def is_reordered(loader: Any, saved: Place, now: Place) -> bool:
    """Whether the new sizes are known to give the epoch that was begun another order."""
    if not saved.samples or not isinstance(loader, DeviceLoader):
        return False
    base = loader.base_dataloader
    if isinstance(base.dataset, IterableDataset):
        return bool(base.num_workers > 1 and saved.batch_size != now.batch_size)
    return isinstance(sampler_of(base), LengthGroupedSampler) and saved.grouping != now.grouping


@contextmanager
def _grouped_as_before(batches: Any, saved: Place) -> Iterator[None]:
    with replaced(batches.sampler, "batch_size", saved.grouping), without_first(batches, "sampler", saved.samples):
        yield


def shortening(loader: Any, saved: Place, now: Place, args: Any) -> AbstractContextManager[Any] | None:
    """A block in which the loader lacks the samples that are done, if those can be told."""
    if not isinstance(loader, DeviceLoader):
        return None
    base, reads_all = loader.base_dataloader, loader.position.reads_all
    counts_samples = getattr(batches_of(base), "batch_size", None) == now.batch_size
    if counts_samples and type(sampler_of(base)) is LengthGroupedSampler:
        return _grouped_as_before(batches_of(base), saved)
    if counts_samples and (block := without_samples(base, saved.samples, reads_all=reads_all)):
        return block
    # Any other order may depend on the sizes that its sampler or its workers were given.
    has_sampler = not isinstance(base.dataset, IterableDataset)
    if saved.batch_size != now.batch_size or (has_sampler and saved.accumulation != now.accumulation):
        return None
    # GRPO's sampler, and the one that balances the ranks' batches, are given the number of ranks too.
    by_ranks = hasattr(args, "num_generations") or getattr(args, "train_sampling_strategy", "") == "batch_rebalance"
    if by_ranks and saved.ranks != now.ranks:
        return None
    if reads_all:
        return without_first(loader, "base_dataloader", saved.samples // now.batch_size)
    if isinstance(base.batch_sampler, BatchSamplerShard) and not by_ranks:
        return without_first(base.batch_sampler, "batch_sampler", saved.samples // now.batch_size)
    return without_first(loader, "base_dataloader", saved.samples // now.rows) if saved.ranks == now.ranks else None

"""Dropping the rows that fill an epoch's last step, where Accelerate's `gather_for_metrics` cannot."""

from __future__ import annotations

from typing import Any

import torch
from accelerate.data_loader import DataLoaderDispatcher
from accelerate.utils import recursively_apply

from accelerators.integrations._huggingface.loaders import DeviceLoader
from accelerators.integrations._huggingface.order import batches_of, sampler_of
from accelerators.integrations._huggingface.state import data_world_size


def without_repeats(gathered: Any, loader: Any, *, as_objects: bool) -> Any:
    """Drop the samples that a `DistributedSampler` repeats. Each is the last row of one of the last ranks."""
    if not (isinstance(loader, DeviceLoader) and loader.end_of_dataloader):
        return gathered
    prepared = loader if loader.origin is None else loader.origin
    sampler, batches, ranks = sampler_of(prepared), batches_of(prepared), data_world_size()
    if not prepared.is_split or sampler.num_replicas != ranks:
        return gathered
    size = getattr(batches, "batch_size", 1)
    rows, repeats = len(sampler) % size or size, sampler.total_size - len(sampler.dataset)
    if repeats <= 0 or (rows < size and batches.drop_last):
        return gathered
    real = [index for index in range(ranks * rows) if index % rows < rows - 1 or index // rows < ranks - repeats]

    def keep_real(values: Any) -> Any:
        if len(values) != ranks * rows:  # Not a row for each sample, such as each rank's mean.
            return values
        return values[real] if torch.is_tensor(values) else [values[index] for index in real]

    return keep_real(gathered) if as_objects else recursively_apply(keep_real, gathered)


def holds_only_tensors(data: Any) -> bool:
    """Otherwise `gather_for_metrics` gathers the items of `data` as objects."""
    try:
        recursively_apply(lambda each: each, data, error_on_other_type=True)
    except TypeError:
        return False
    return True


def rows_in_last_batch(loader: Any) -> int | None:
    """This rank's rows, fillers included, if the loader has just given a batch that may have some."""
    if not (isinstance(loader, DeviceLoader) and loader.end_of_dataloader):
        return None
    if isinstance(loader, DataLoaderDispatcher):
        return -(-int(loader.remainder) // data_world_size())
    prepared: Any = loader
    size: int = getattr(batches_of(prepared), "batch_size", None) or 1
    if prepared.is_split:
        return len(sampler_of(prepared)) % size or size
    return int(prepared.total_batch_size) // data_world_size() if prepared.remainder > 0 else None

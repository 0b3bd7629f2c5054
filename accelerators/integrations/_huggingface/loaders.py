"""Accelerate's two data loaders, with batches that pass through `Device.to` and end in a step mark.

Accelerate broadcasts generator states and whole batches through the device's backend, which may refuse CPU tensors or
round integers. These loaders send them between the hosts instead.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any

import torch
from accelerate.data_loader import DataLoaderDispatcher, DataLoaderShard
from accelerate.utils import concatenate, find_batch_size

from accelerators.integrations._batches import device_batches
from accelerators.integrations._huggingface.state import current_group


def adapt(loader: Any, rng_types: list[str]) -> Any:
    """Turn a loader that Accelerate has prepared into ours, with the same attributes."""
    if not isinstance(loader, (DataLoaderShard, DataLoaderDispatcher)):
        return loader
    adapted: Any = object.__new__(DeviceShard if isinstance(loader, DataLoaderShard) else DeviceDispatcher)
    vars(adapted).update(vars(loader), rng_types=None, shared_generators=rng_types)
    if isinstance(adapted, DeviceShard):
        # Before the first loop, because skip_first_batches() returns a plain loader that shares only the sampler.
        adapted.share_generators(set(rng_types) & {"generator"})
    return adapted


class DeviceShard(DataLoaderShard):  # type: ignore[misc]
    """Every rank reads its own part of the data."""

    device: torch.device | None

    def __iter__(self) -> Iterator[Any]:
        device, move = current_group().device, self.device is not None
        return device_batches(device, self._host_batches(), move=move, non_blocking=self._non_blocking)

    def _host_batches(self) -> Iterator[Any]:
        self.share_generators(set(self.shared_generators))
        batches = super().__iter__()
        while True:
            # Without a device the base class moves nothing, so the batch is still on the host to be checked.
            target, self.device = self.device, None
            try:
                batch = next(batches)
            except StopIteration:
                return
            finally:
                self.device = target
            yield batch

    def __reduce__(self) -> tuple[Any, ...]:
        return (DeviceShard, *super().__reduce__()[1:])

    def share_generators(self, kinds: set[str]) -> None:
        """Give every rank the generators of rank 0, since the shares of ranks that shuffle differently overlap."""
        group, generator = current_group(), self.synchronized_generator
        if group.world_size == 1:
            return
        if "generator" in kinds and generator is not None:
            generator.set_state(group.broadcast_object(generator.get_state()))
        if kinds - {"generator", "torch"}:
            group.device.set_rng_state(group.broadcast_object(group.device.get_rng_state()))
        elif "torch" in kinds:
            torch.set_rng_state(group.broadcast_object(torch.get_rng_state()))


class DeviceDispatcher(DataLoaderDispatcher):  # type: ignore[misc]
    """Rank 0 reads the data, and every rank takes its slice."""

    iteration: int

    def __iter__(self) -> Iterator[Any]:
        return device_batches(current_group().device, self._host_batches(), non_blocking=self._non_blocking)

    def _host_batches(self) -> Iterator[Any]:
        self.begin()
        self.set_epoch(self.iteration)
        wholes = self._whole_batches()
        first = upcoming = next(wholes, None)
        for index in itertools.count():
            if upcoming is None:
                break
            whole, upcoming = upcoming, next(wholes, None)
            if upcoming is None:
                self.end_of_dataloader, self.remainder = True, find_batch_size(whole)
                self._update_state_dict()
            if index >= self.skip_batches:
                yield self._own_slice(whole, first)
        self.iteration += 1
        self.end()

    def __reduce__(self) -> tuple[Any, ...]:
        return (DeviceDispatcher, *super().__reduce__()[1:])

    def _whole_batches(self) -> Iterator[Any]:
        group = current_group()
        source = iter(self.base_dataloader) if group.rank == 0 else iter(())
        count = 1 if self.split_batches else group.world_size
        while True:
            self._update_state_dict()
            parts = list(itertools.islice(source, count))
            whole = concatenate(parts) if parts and (len(parts) == count or not self._drop_last) else None
            if group.world_size > 1:
                whole = group.broadcast_object(whole)
            if whole is None:
                return
            yield whole

    def _own_slice(self, whole: Any, filler: Any) -> Any:
        """A batch that does not divide is filled up from the first, and `gather_for_metrics` drops those rows."""
        group = current_group()
        rows = -(-find_batch_size(whole) // group.world_size)
        while find_batch_size(whole) < rows * group.world_size:
            whole = concatenate([whole, filler])
        own = slice(group.rank * rows, (group.rank + 1) * rows)
        return self.slice_fn(whole, own, process_index=group.rank, num_processes=group.world_size)

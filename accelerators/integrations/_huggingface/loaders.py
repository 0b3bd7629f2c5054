"""Accelerate's two data loaders, with batches that pass through `Device.to` and end in a step mark.

Accelerate broadcasts generator states and whole batches through the device's backend, which may refuse CPU tensors or
round integers. These loaders send them between the hosts instead.
"""

from __future__ import annotations

import functools
import inspect
import itertools
from collections.abc import Iterator
from typing import Any

import torch
from accelerate.data_loader import DataLoaderDispatcher, DataLoaderShard, SeedableRandomSampler
from accelerate.utils import concatenate, find_batch_size
from torch.utils.data import DistributedSampler, IterableDataset

from accelerators import ArgumentError
from accelerators.integrations._batches import device_batches, require_same_data
from accelerators.integrations._huggingface import generators
from accelerators.integrations._huggingface.collectives import Stock
from accelerators.integrations._huggingface.order import RANDOM_SAMPLERS, sampler_of
from accelerators.integrations._huggingface.positions import Position
from accelerators.integrations._huggingface.state import current_group, data_rank, data_world_size, ranks_per_batch

# A batch, and torchdata's state just after it was read. The batch is `_END` when there are no more.
_Read = tuple[Any, dict[str, Any]]
_END = object()


class _NotStatefulError(ArgumentError, AttributeError):
    """Also what Accelerate raises."""


class DeviceLoader:
    """The loop that both loaders share. It reads one step ahead, because Accelerate must know which is the last."""

    base_dataloader: Any
    end_of_dataloader: bool
    iteration: int
    skip_batches: int
    use_stateful_dataloader: bool
    _non_blocking: bool
    origin: Any = None
    """For a result of `skip_first_batches`: the loader whose epoch it finishes."""
    skipped = 0
    unchecked: Any = None
    """The script's `DataLoader`, until the first loop has made sure that the ranks hold the same data."""
    is_split = False
    """Whether a `DistributedSampler` shares out the data."""

    @functools.cached_property
    def position(self) -> Position:
        return Position(self.base_dataloader, 1)

    def state_dict(self) -> dict[str, Any]:
        self._require_stateful()
        return self.save_position()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._require_stateful()
        self.load_position(state_dict)

    def save_position(self) -> dict[str, Any]:
        return self.position.state_dict(self.iteration)

    def load_position(self, state: dict[str, Any]) -> None:
        """A loader that is not stateful takes only the epoch and its shuffle, and leaves skipping to the script."""
        self.iteration = self.position.load_state_dict(state, self.iteration)

    def _require_stateful(self) -> None:
        if not self.use_stateful_dataloader:
            raise _NotStatefulError(
                "This loader keeps no state. Pass dataloader_config=DataLoaderConfiguration("
                "use_stateful_dataloader=True), or resume with skip_first_batches()."
            )

    def __iter__(self: Any) -> Iterator[Any]:
        move = isinstance(self, DataLoaderDispatcher) or self.device is not None
        return device_batches(current_group().device, self._host_batches(), move=move, non_blocking=self._non_blocking)

    def _host_batches(self: Any) -> Iterator[Any]:
        if (prepared := self if self.origin is None else self.origin).unchecked is not None:
            require_same_data(current_group(), prepared.unchecked, "use it without prepare()")
            prepared.unchecked = None
        self._begin()
        if prepared.is_split:
            self.remainder = -1  # Accelerate would cut off real samples. `fillers.without_repeats` drops the others.
        self.set_epoch(self.iteration)
        if self.origin is not None:
            self.origin.set_epoch(self.iteration)  # It reaches the sampler, which older releases do not from here.
        reads = self._read()
        with self.position.starting(self.iteration, None if self.origin is None else self.skipped) as (steps, unwanted):
            batch, inner = first = next(reads)
        if self.position.offset and self.remainder >= 0:
            self.remainder = (self.remainder - self.position.offset) % self.total_batch_size
        for index in itertools.count():
            if batch is _END:
                break
            upcoming = next(reads)
            if index >= unwanted + self.skip_batches:
                steps += 1
                self.position.advance(steps, inner)
                if upcoming[0] is _END:
                    self.end_of_dataloader = True
                    self.position.finish(self.iteration + 1, upcoming[1])
                yield self._own_part(batch, first[0])
            batch, inner = upcoming
        self.iteration += 1
        self.position.finish(self.iteration, inner)
        if self.origin is not None:
            self.origin.iteration = self.iteration
        self.end()

    def _inner_state(self) -> dict[str, Any]:
        return self.base_dataloader.state_dict() if hasattr(self.base_dataloader, "state_dict") else {}


class DeviceShard(DeviceLoader, DataLoaderShard):  # type: ignore[misc]
    """Every rank reads its own part of the data."""

    def __reduce__(self) -> tuple[Any, ...]:
        return (DeviceShard, *super().__reduce__()[1:])

    @property
    def total_batch_size(self) -> Any:
        # Older releases cannot tell it once batches are skipped, and would then keep the last step's fillers.
        return super().total_batch_size if self.origin is None else self.origin.total_batch_size

    def _begin(self) -> None:
        # The shares of ranks that shuffle differently would overlap.
        generator = self.synchronized_generator
        generators.share([kind for kind in self.shared_generators if generator or kind != "generator"], generator)
        sampler = sampler_of(self.base_dataloader)
        # With `use_seedable_sampler`, Accelerate leaves any other kind of sampler to torch's global generator.
        is_global = getattr(sampler, "generator", False) is None and not isinstance(sampler, SeedableRandomSampler)
        if is_global and hasattr(self.base_dataloader.batch_sampler, "batch_sampler") and not self.position.reads_all:
            generators.share(["torch"], None)
        self.begin()

    def _read(self) -> Iterator[_Read]:
        for batch in self.base_dataloader:
            yield batch, self._inner_state()
        yield _END, self._inner_state()

    def _own_part(self, batch: Any, first: Any) -> Any:
        return batch


class DeviceDispatcher(DeviceLoader, DataLoaderDispatcher):  # type: ignore[misc]
    """Rank 0 reads the data, and every rank takes its slice."""

    def __reduce__(self) -> tuple[Any, ...]:
        return (DeviceDispatcher, *super().__reduce__()[1:])

    @property
    def batches_in_step(self) -> int:
        return 1 if self.split_batches else current_group().world_size

    def _begin(self) -> None:
        self.begin()

    def _read(self) -> Iterator[_Read]:
        group, count = current_group(), self.batches_in_step
        source = iter(self.base_dataloader) if group.rank == 0 else iter(())
        while True:
            parts = list(itertools.islice(source, count))
            whole = concatenate(parts) if parts and (len(parts) == count or not self._drop_last) else None
            inner = self._inner_state() if group.rank == 0 else {}
            if group.world_size > 1:
                # With the state, so that any rank's state_dict() serves to resume.
                whole, inner = group.broadcast_object((whole, inner))
            yield _END if whole is None else whole, inner

    def _own_part(self, whole: Any, first: Any) -> Any:
        """A batch that does not divide is filled up from the first, and `gather_for_metrics` drops those rows."""
        group = current_group()
        if self.end_of_dataloader:
            self.remainder = find_batch_size(whole)
        rows = -(-find_batch_size(whole) // group.world_size)
        while find_batch_size(whole) < rows * group.world_size:
            whole = concatenate([whole, first])
        own = slice(group.rank * rows, (group.rank + 1) * rows)
        return self.slice_fn(whole, own, process_index=group.rank, num_processes=group.world_size)


def prepare_data_loader(stock: Stock, dataloader: Any, *args: Any, **kwargs: Any) -> Any:
    options = inspect.signature(stock).bind(dataloader, *args, **kwargs).arguments
    is_split = isinstance(sampler := sampler_of(dataloader), DistributedSampler) and sampler.num_replicas > 1
    if is_split:  # Accelerate would split each rank's share again.
        options |= {"num_processes": 1, "process_index": 0, "split_batches": False, "dispatch_batches": False}
    shares_out = not is_split and options.get("num_processes") in (None, current_group().world_size)
    if shares_out and ranks_per_batch() > 1:
        if options.get("dispatch_batches"):
            raise ArgumentError("dispatch_batches gives each rank other rows, unlike tensor and context. Leave it out.")
        options |= {"num_processes": data_world_size(), "process_index": data_rank(), "dispatch_batches": False}
    prepared = stock(**options)
    if options.get("torch_device_mesh") or not (options.get("device") is None or _names_ours(options["device"])):
        return prepared
    base = prepared.base_dataloader
    if prepared.use_stateful_dataloader:
        base.load_state_dict({})  # This drops the iterator that Accelerate has opened before the shuffle was shared.
        sampler = sampler_of(base)
        if type(sampler) in RANDOM_SAMPLERS and sampler.generator is None:
            # A shuffle that is drawn from torch's global generator could not be repeated.
            sampler.generator = torch.Generator().manual_seed(int(torch.randint(2**62, (), device="cpu")))
    loader = _around(base, prepared, skip_batches=0)
    batches = dataloader.batch_sampler if dataloader.batch_sampler is not None else dataloader.sampler
    ranks = 1 if options.get("split_batches") else data_world_size()
    reads_all = isinstance(loader, DataLoaderDispatcher) or data_world_size() == 1
    loader.position = Position(base, ranks * (getattr(batches, "batch_size", None) or 1), reads_all)
    loader.is_split = is_split
    if shares_out:
        loader.unchecked = dataloader
    return loader


def skip_first_batches(stock: Stock, dataloader: Any, num_batches: int = 0) -> Any:
    if not isinstance(dataloader, DeviceLoader):
        return stock(dataloader, num_batches)
    origin: Any = dataloader if dataloader.origin is None else dataloader.origin
    steps = dataloader.skipped + num_batches
    # A sampler skips without loading. Accelerate would skip one batch for each step, though a dispatcher reads several.
    base = stock(origin, steps * getattr(origin, "batches_in_step", 1)).base_dataloader
    rest = _around(base, origin, skip_batches=steps if isinstance(origin.dataset, IterableDataset) else 0)
    rest.origin, rest.skipped, rest.position, rest.iteration = origin, steps, origin.position, dataloader.iteration
    return rest


def send_to_device(stock: Stock, tensor: Any, device: Any, non_blocking: bool = False, skip_keys: Any = None) -> Any:
    """Accelerate's own walks the containers, and comes back here for each item."""
    if hasattr(tensor, "to") and _names_ours(device) and current_group().device.device_type != "cpu":
        return current_group().device.to(tensor, non_blocking=non_blocking)
    return stock(tensor, device, non_blocking, skip_keys)


def _around(base: Any, like: Any, skip_batches: int) -> Any:
    """Our loader around that `DataLoader`, with the options of one that is prepared."""
    options = {"skip_batches": skip_batches, "_drop_last": like._drop_last, "_non_blocking": like._non_blocking}
    loader: Any
    if isinstance(like, DataLoaderDispatcher):
        loader = DeviceDispatcher(base.dataset, split_batches=like.split_batches, slice_fn=like.slice_fn, **options)
    else:
        generator = like.synchronized_generator
        loader = DeviceShard(base.dataset, device=like.device, synchronized_generator=generator, **options)
        kinds = getattr(like, "shared_generators", like.rng_types)
        loader.shared_generators = ["generator"] if kinds is None else kinds
    loader.base_dataloader, loader.use_stateful_dataloader = base, like.use_stateful_dataloader
    return loader


def _names_ours(device: Any) -> bool:
    ours = current_group().device.torch_device
    return str(device) in (str(ours), ours.type)

"""Ray Train's own functions, made to serve the worker's device and group.

Ray chooses a device from a fixed table, which answers the CPU for hardware that it does not know. It also assumes
that its world rank is the process group's.
"""

from __future__ import annotations

import functools
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import ray.data.iterator
import ray.train
import ray.train.torch
import torch
from ray.data import DataIterator
from ray.data.collate_fn import is_tensor_batch_type
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.data import DataLoader

from accelerators import Group, UnsupportedError, get_device
from accelerators.integrations._batches import device_batches, require_same_data
from accelerators.upstream import Private, require

require("ray", [Private("ray.data.iterator:_IterableFromIterator")])


class _Thread(threading.local):
    wants_host_batches = False


_thread = _Thread()


def extend_ray(group: Group) -> None:
    """For a worker's process, which serves only this job."""
    replacements: dict[Any, Any] = {
        ray.train.torch.get_device: _get_device,
        ray.train.torch.get_devices: _get_devices,
        ray.train.torch.prepare_model: _prepare_model,
        ray.train.torch.prepare_data_loader: functools.partial(
            _prepare_data_loader, ray.train.torch.prepare_data_loader
        ),
    }
    context_class: Any = type(ray.train.get_context())
    place = ray.train.get_context().get_world_rank()
    if not all(group.all_gather_object(place == group.rank)):
        # A script saves where Ray's world rank is 0, but the group's rank 0 is the one that has the whole state.
        context_class.get_world_rank = lambda context: group.rank
        replacements[ray.train.report] = functools.partial(_report, ray.train.report, group, place)
    _replace_everywhere(replacements)
    iterator_class: Any = DataIterator
    iterator_class.iter_torch_batches = functools.partialmethod(_iter_torch_batches, DataIterator.iter_torch_batches)


def _replace_everywhere(replacements: dict[Any, Any]) -> None:
    """Also in the modules that have imported a function by name, as the user's may have."""
    by_id = {id(stock): ours for stock, ours in replacements.items()}
    for module in list(sys.modules.values()):
        names = getattr(module, "__dict__", None)
        if isinstance(names, dict):
            names.update({name: by_id[id(value)] for name, value in list(names.items()) if id(value) in by_id})


def _get_device() -> torch.device:
    return torch.device("cpu") if _thread.wants_host_batches else get_device().torch_device


def _get_devices() -> list[torch.device]:
    return [_get_device()]


def _prepare_model(
    model: torch.nn.Module,
    move_to_device: bool | torch.device = True,
    parallel_strategy: str | None = "ddp",
    parallel_strategy_kwargs: dict[str, Any] | None = None,
) -> torch.nn.Module:
    device = get_device()
    if parallel_strategy and parallel_strategy != "ddp":
        raise UnsupportedError(
            f"Under DeviceConfig, prepare_model has no parallel_strategy={parallel_strategy!r}. Use 'ddp' or None. "
            "To shard the model, call get_device().shard(model) instead."
        )
    if isinstance(move_to_device, torch.device) and move_to_device.type != device.device_type:
        model.to(move_to_device)
    elif move_to_device:
        device.to(model)
    _mark_optimizer_steps()
    if parallel_strategy and device.init_process_group().world_size > 1:
        return device.data_parallel(model, **parallel_strategy_kwargs or {})
    return model


@functools.cache
def _mark_optimizer_steps() -> None:
    """A script written for Ray calls `optimizer.step()`, so nothing else would end a lazy device's graph."""
    device = get_device()
    register_optimizer_step_post_hook(lambda *_: None if torch.compiler.is_compiling() else device.mark_step())


def _prepare_data_loader(
    stock: Callable[..., DataLoader[Any]],
    data_loader: DataLoader[Any],
    add_dist_sampler: bool = True,
    move_to_device: bool = True,
    auto_transfer: bool = True,
) -> DataLoader[Any]:
    share = stock(data_loader, add_dist_sampler, move_to_device=False)
    if share is not data_loader:
        require_same_data(get_device().init_process_group(), data_loader, "pass add_dist_sampler=False")
    return _DeviceLoader(share, auto_transfer) if move_to_device else share


class _DeviceLoader(DataLoader[Any]):
    """Has the attributes of the loader inside, since a script calls `loader.sampler.set_epoch`."""

    def __init__(self, loader: DataLoader[Any], non_blocking: bool) -> None:
        vars(self).update(vars(loader))
        self._loader, self._non_blocking = loader, non_blocking

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        return device_batches(get_device(), self._loader, non_blocking=self._non_blocking)


def _iter_torch_batches(iterator: DataIterator, stock: Callable[..., Iterable[Any]], **options: Any) -> Iterable[Any]:
    """Ray Data would move batches on a thread of its own, with no range check."""
    asked, device = options.get("device", "auto"), get_device()
    if asked != "auto" and (asked is None or torch.device(asked).type != device.device_type):
        return stock(iterator, **options)
    _thread.wants_host_batches = True  # Older releases refuse device="cpu" together with a collate_fn.
    try:
        batches = stock(iterator, **options | {"device": "auto"})
    finally:
        _thread.wants_host_batches = False

    def moved() -> Iterator[Any]:
        for batch in batches:
            yield device.to(batch, non_blocking=True) if is_tensor_batch_type(batch) else batch
            device.mark_step()

    # It can be looped over once in each epoch, and Ray's prepare_trainer for transformers looks for this class.
    return ray.data.iterator._IterableFromIterator(moved)


def _report(stock: Callable[..., None], group: Group, place: int, metrics: Any, *args: Any, **options: Any) -> None:
    """Ray keeps the metrics of its first worker, so each worker passes on those of the rank that has its number."""
    stock(group.all_gather_object(metrics)[place], *args, **options)

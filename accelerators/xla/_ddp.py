"""Data parallelism whose collectives all stay inside the step's graph.

torch's DistributedDataParallel does not serve here. Its broadcasts multiply a receiver's values by zero, so one
infinity in a buffer becomes NaN on every rank. It reads collective results on the host, which are zeros in a
graph-extraction run. And it refuses a parameter that two of torch_xla's checkpoints share.
"""

from __future__ import annotations

import functools
import inspect
import os
import weakref
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import torch
import torch_xla.core.xla_model as xm
from torch.nn.parallel import DistributedDataParallel
from torch.utils import _pytree as pytree

from accelerators.errors import ArgumentError, CollectiveError
from accelerators.protocol._parallel import ParallelModule

if TYPE_CHECKING:
    from accelerators.protocol import Group

_HONOURED = {"broadcast_buffers", "bucket_cap_mb", "find_unused_parameters", "init_sync", "static_graph"}
_MAKING_NO_DIFFERENCE = {"check_reduction", "device_ids", "dim", "gradient_as_bucket_view", "output_device"}


class DataParallel(ParallelModule):
    """Averages the gradients at the end of each backward pass, with the calls of `xm.reduce_gradients`."""

    def __init__(
        self, module: torch.nn.Module, device: torch.device, group: Group | None, options: Mapping[str, Any]
    ) -> None:
        super().__init__()
        _check_arguments(module, device, options)
        self.module = module
        self.require_backward_grad_sync = True
        self._group = group
        self._broadcast_buffers = options.get("broadcast_buffers", True)
        self._allow_unused = options.get("find_unused_parameters") or options.get("static_graph")
        self._bucket_mb = options.get("bucket_cap_mb") or int(os.environ.get("ALLREDUCE_GRADIENTS_BUCKET_SIZE_MB") or 0)
        self._trained = {name: each for name, each in module.named_parameters() if each.requires_grad}
        self._unaveraged: set[str] = set()
        self._expects_backward = False
        self._end_is_watched = False
        self._buffers_may_differ = False
        if group is None:
            return
        if options.get("init_sync", True):
            _require_same_model(module, group)
            _copy_from_first_rank([*module.parameters(), *(module.buffers() if self._broadcast_buffers else ())], group)
        for name, parameter in self._trained.items():
            hook = functools.partial(_note_gradient, weakref.ref(self), name)
            weakref.finalize(self, parameter.register_post_accumulate_grad_hook(hook).remove)

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        """Accumulate gradients locally. The first backward pass outside averages the whole sum."""
        before, self.require_backward_grad_sync = self.require_backward_grad_sync, False
        try:
            yield
        finally:
            self.require_backward_grad_sync = before

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if self._group is None:
            return self.module(*args, **kwargs)
        if self._broadcast_buffers and self._buffers_may_differ:
            _copy_from_first_rank(self.module.buffers(), self._group)
        self._buffers_may_differ = torch.is_grad_enabled() and self.require_backward_grad_sync
        output = self.module(*args, **kwargs)
        if torch.is_grad_enabled():
            self._expects_backward, self._end_is_watched = True, False
            for leaf in pytree.tree_leaves(output):
                if isinstance(leaf, torch.Tensor) and leaf.grad_fn is not None:
                    leaf.register_hook(self._watch_end)
        return output

    def _watch_end(self, _gradient: object = None) -> None:
        # An output is reached in the outermost backward pass, whereas a checkpoint runs one of its own inside.
        if not self._end_is_watched:
            self._expects_backward = self._end_is_watched = True
            torch.autograd.Variable._execution_engine.queue_callback(self._finish_backward)

    def _finish_backward(self) -> None:
        self._end_is_watched = False
        if self.require_backward_grad_sync and self._unaveraged:
            self._average(self._used_by_any_rank())
            self._unaveraged.clear()
            self._expects_backward = False

    def _used_by_any_rank(self) -> list[torch.nn.Parameter]:
        assert self._group
        if self._allow_unused:
            used = torch.tensor([name in self._unaveraged for name in self._trained], device="cpu")
            flags = self._group.all_reduce(used, "max").tolist()
            return [parameter for parameter, flag in zip(self._trained.values(), flags, strict=True) if flag]
        if unused := [name for name in self._trained if name not in self._unaveraged]:
            raise CollectiveError(
                f"{len(unused)} parameters got no gradient on rank {self._group.rank}, first {unused[0]!r}, so the "
                "ranks may disagree on what to average. Freeze them, or pass find_unused_parameters=True."
            )
        return list(self._trained.values())

    def _average(self, parameters: list[torch.nn.Parameter]) -> None:
        assert self._group
        for parameter in parameters:
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
        gradients = [parameter.grad for parameter in reversed(parameters)]
        # The backend's collectives leave the layout unpinned, and one graph cannot hold both kinds.
        scale = 1 / self._group.world_size
        with torch.no_grad():
            if self._bucket_mb:
                xm.all_reduce_bucketized_gradients(
                    gradients, scale=scale, groups=None, pin_layout=False, bucket_cap_mb=self._bucket_mb
                )
            else:
                xm.all_reduce(xm.REDUCE_SUM, gradients, scale=scale, pin_layout=False)


def _note_gradient(owner: weakref.ref[DataParallel], name: str, _parameter: torch.Tensor) -> None:
    if (replica := owner()) is not None and replica._expects_backward:
        replica._unaveraged.add(name)
        replica._watch_end()  # The output may have been an object that hides its tensors.


def _check_arguments(module: torch.nn.Module, device: torch.device, options: Mapping[str, Any]) -> None:
    defaults = inspect.signature(DistributedDataParallel.__init__).parameters
    for name in options.keys() - _HONOURED - _MAKING_NO_DIFFERENCE:
        if name not in defaults or options[name] != defaults[name].default:
            raise ArgumentError(
                f"data_parallel() has no option {name!r} on XLA. It takes {', '.join(sorted(_HONOURED))}."
            )
    for name, parameter in module.named_parameters():
        if parameter.device != device:
            raise ArgumentError(f"The parameter {name!r} is on {parameter.device}. Call device.to(module) first.")


def _require_same_model(module: torch.nn.Module, group: Group) -> None:
    own = [f"{name} {tuple(each.shape)} {each.dtype}" for name, each in module.named_parameters()]
    matches = group.all_gather_object(group.broadcast_object(own) == own)
    if not all(matches):
        raise CollectiveError(
            f"The parameters of rank {matches.index(False)} differ from rank 0's in name, shape or dtype. "
            "Build the same model on every rank."
        )


@torch.no_grad()
def _copy_from_first_rank(tensors: Iterable[torch.Tensor], group: Group) -> None:
    # Through `.data`, so that a backward pass that is still to come does not take its saved buffers for changed.
    filled = [tensor.data for tensor in tensors if tensor.numel()]
    if floats := [tensor for tensor in filled if tensor.is_floating_point()]:
        # A factor that is data, unlike a branch, gives every rank the same graph.
        is_source = torch.tensor([group.rank == 0], device="cpu").to(floats[0].device)[0]
        parts = [torch.where(is_source, tensor, torch.zeros_like(tensor)) for tensor in floats]
        xm.all_reduce(xm.REDUCE_SUM, parts, pin_layout=False)
        for tensor, value in zip(floats, parts, strict=True):
            tensor.copy_(value)
    if others := [tensor for tensor in filled if not tensor.is_floating_point()]:
        for tensor, value in zip(others, group.broadcast(others), strict=True):
            tensor.copy_(value)

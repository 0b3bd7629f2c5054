"""Data parallelism whose collectives all stay inside the step's graph.

torch's DistributedDataParallel does not serve here. Its broadcasts multiply a receiver's values by zero, so one
infinity in a buffer becomes NaN on every rank. It reads collective results on the host, which are zeros in a
graph-extraction run. And it refuses a parameter that two of torch_xla's checkpoints share.
"""

from __future__ import annotations

import inspect
import os
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
import torch_xla.core.xla_model as xm
from torch.nn import Module
from torch.nn.parallel import DistributedDataParallel

from accelerators._ops.wrappers import SingleRank
from accelerators._runtime.state import live_group
from accelerators._utils.tensors import dtype_name
from accelerators.distributed.ddp import replicas
from accelerators.distributed.ddp.averaging import Averaging
from accelerators.distributed.ddp.save_once import save_once
from accelerators.distributed.layout.copies import ranks_of
from accelerators.errors import ArgumentError, RecompileWarning
from accelerators.protocol import Group
from accelerators.protocol._parallel import ParallelModule

_HONOURED = {
    "broadcast_buffers",
    "bucket_cap_mb",
    "find_unused_parameters",
    "forward_sync_buffers",
    "init_sync",
    "static_graph",
}
_MAKING_NO_DIFFERENCE = {"check_reduction", "device_ids", "dim", "gradient_as_bucket_view", "output_device"}


def data_parallel(
    device: torch.device, group: Group | None, module: Module, options: Mapping[str, Any]
) -> ParallelModule:
    defaults = inspect.signature(DistributedDataParallel).parameters
    for name in options.keys() - _HONOURED - _MAKING_NO_DIFFERENCE:
        if name not in defaults or options[name] != defaults[name].default:
            raise ArgumentError(
                f"data_parallel() has no option {name!r} on XLA. It takes {', '.join(sorted(_HONOURED))}."
            )
    replicas.require_on_device(module, device)
    return SingleRank(module) if group is None or group.world_size == 1 else DataParallel(module, group, options)


class DataParallel(ParallelModule):
    """Averages the gradients at the end of each backward pass, with the calls of `xm.reduce_gradients`.

    Rank 0's buffers travel beside them. DDP sends them in the next forward pass, which here would give the step after
    an evaluation, and an evaluation's first batch, graphs of their own to compile.
    """

    def __init__(self, module: Module, group: Group, options: Mapping[str, Any]) -> None:
        super().__init__()
        self.module = module
        self.require_backward_grad_sync = True
        each_step, at_all = options.get("forward_sync_buffers"), options.get("broadcast_buffers") is not False
        self._sends_buffers = at_all if each_step is None else each_step
        self._init_sync = options.get("init_sync", True)
        self._allow_unused = options.get("find_unused_parameters") or options.get("static_graph")
        self._bucket_mb = options.get("bucket_cap_mb") or int(os.environ.get("ALLREDUCE_GRADIENTS_BUCKET_SIZE_MB") or 0)
        if self._init_sync:
            state = replicas.ReplicatedState(module)
            tensors = [*state.parameters.values(), *(state.buffers() if at_all or each_step is not None else ())]
            replicas.require_same_layout(group.all_gather_object(replicas.layout_digest(tensors)))
            _copy_from_first_rank(tensors, group)
            self._leaves_some_out = any(group.all_gather_object(state.has_own_parameters()))
        self._start(group)

    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__()  # type: ignore[no-untyped-call]
        return {name: value for name, value in state.items() if name != "_averaging"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        group = live_group()
        if group is None or group.world_size == 1:
            replicas.restore_as_single_rank(self, state)
        else:
            super().__setstate__(state)  # type: ignore[no-untyped-call]
            self._start(group)

    def _start(self, group: Group) -> None:
        self._averaging = _GraphAveraging(self, group)
        save_once(self._averaging)

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        before, self.require_backward_grad_sync = self.require_backward_grad_sync, False
        try:
            yield
        finally:
            self.require_backward_grad_sync = before

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if torch.is_grad_enabled():
            self._averaging.adopt_new_parameters()
        self._averaging.before_forward()
        output = self.module(*args, **kwargs)
        self._averaging.after_forward(self, output)
        return output


class _GraphAveraging(Averaging):
    def __init__(self, wrapper: DataParallel, group: Group) -> None:
        super().__init__(wrapper, ranks_of(group), sends_buffers=wrapper._sends_buffers, init_sync=wrapper._init_sync)
        self._group = group
        self._must_reach_all = self._has_warned = False

    def add_up(self, small_numbers: list[Any]) -> list[Any]:
        return replicas.add_up_on_hosts(self._group, torch.tensor(small_numbers, dtype=torch.int64, device="cpu"))

    def average(self, gradients: list[torch.Tensor]) -> None:
        # The backend's collectives leave the layout unpinned, and one graph cannot hold both kinds.
        scale, bucket_mb = 1 / self._group.world_size, self.wrapper._bucket_mb
        if bucket_mb:
            xm.all_reduce_bucketized_gradients(
                gradients[::-1], scale=scale, groups=None, pin_layout=False, bucket_cap_mb=bucket_mb
            )
        else:
            xm.all_reduce(xm.REDUCE_SUM, gradients[::-1], scale=scale, pin_layout=False)

    def copy_from_first_rank(self, tensors: Sequence[torch.Tensor]) -> None:
        _copy_from_first_rank(tensors, self._group)

    def begin_backward(self, averages: bool, through_wrapper: bool) -> bool:
        self._must_reach_all = through_wrapper and not self.may_be_partial()
        if not through_wrapper:
            self.forward_passes = 0
        return False

    def end_backward(self, was_whole: bool) -> bool:
        self.adopt_new_parameters()
        named, size = self.state.parameters, self._group.world_size
        used = {name: each for name, each in named.items() if id(each) in self.local and each.grad is not None}
        unused = [name for name, each in named.items() if each.requires_grad and name not in used]
        if not self.wrapper._allow_unused and not (used and unused):
            self.average_these(list(used.values()))
            return True
        if not self.wrapper._allow_unused and self._must_reach_all and self.unreached_outputs <= 0:
            self.start_over()
            raise replicas.unused_parameters_error(unused, self._group.rank)
        users = self.average_local()
        if not self._has_warned and (some := [name for name, count in users.items() if 0 < count < size]):
            self._has_warned = True
            warnings.warn(
                f"Only {users[some[0]]} of {size} ranks used the parameter {some[0]!r}, so they compile "
                "different graphs around one collective. An XLA runtime may abort, hang or corrupt data on that. Take "
                "the same branch on every rank, or compute all branches and select with torch.where.",
                RecompileWarning,
                stacklevel=2,
            )
        return True


@torch.no_grad()
def _copy_from_first_rank(tensors: Iterable[torch.Tensor], group: Group) -> None:
    policy, device = group.device.dtypes, group.device.torch_device
    summed: list[torch.Tensor] = []
    others: list[torch.Tensor] = []
    # Through `.data`, so that a backward pass that is still to come does not take its saved buffers for changed.
    for tensor in (each.data for each in tensors if each.numel()):
        name = dtype_name(tensor.dtype)
        adds_exactly = tensor.is_floating_point() and policy.narrowed.get(name, name) in policy.reducible
        (summed if adds_exactly and tensor.device == device else others).append(tensor)
    if summed:
        # Data, unlike a branch or a constant, gives every rank the same graph. Adding -0.0 changes no value.
        is_source, neutral = (torch.tensor([each], device="cpu").to(device)[0] for each in (group.rank == 0, -0.0))
        parts = [torch.where(is_source, tensor, neutral.to(tensor.dtype)) for tensor in summed]
        xm.all_reduce(xm.REDUCE_SUM, parts, pin_layout=False)
        for tensor, value in zip(summed, parts, strict=True):
            tensor.copy_(value)
    if others:
        for tensor, value in zip(others, group.broadcast(others), strict=True):
            tensor.copy_(value)

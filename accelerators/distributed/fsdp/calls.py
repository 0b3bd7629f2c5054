"""Gathering parameters as an autograd operation, whose backward pass reduces their gradients.

A gathered parameter is an ordinary tensor that lives for as long as something refers to it, so no program can read
freed memory. Autograd would refer to it until the backward pass. A saved-tensor hook therefore stores a note in its
place, and the backward pass gathers it again. torchtitan's SimpleFSDP has the same idea: https://arxiv.org/abs/2411.00284

The hooks on a call's outputs only decide when that happens. Outputs that hide their tensors still train correctly.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import TYPE_CHECKING, Any, cast

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from accelerators._compat import fsdp as private
from accelerators._utils.messages import list_names
from accelerators.distributed.fsdp.exchange import Sharding, Waiting, filtered, sharding_of
from accelerators.distributed.fsdp.precision import Cast
from accelerators.distributed.fsdp.saved import SOURCE, SavedParameter, changed_in_place, dropping_parameters
from accelerators.errors import UnsupportedError

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor


class Call:
    """One use of some shards of one model, from its forward pass to the last backward pass through it.

    Making one starts the gather, and `running()` gives the results.
    """

    def __init__(self, shards: Sequence[Tensor], dtypes: Sequence[torch.dtype], after: object = ()) -> None:
        self.shards, self._dtypes = shards, dtypes
        self.shardings = [cast(Sharding, sharding_of(shard)) for shard in shards]
        self.exchange = self.shardings[0].exchange
        self._stamps = [stamp(shard) for shard in shards]
        self._versions: list[int] = []
        self._gathering: Waiting | None = None
        self._wholes: list[Tensor] | None = None
        self._reducing: tuple[Waiting, list[bool]] | None = None
        self._around: list[Call] = []
        self._before: Call | None = None
        self._backward_id = -1
        # Activation checkpointing repeats a call whose parameters the backward pass has just gathered.
        begun = (each for each in self.exchange.held if each._backward_id == private.backward_id() != -1)
        if repeated := next((each for each in begun if each.serves(shards, dtypes)), None):
            self._wholes = repeated._gathered()
        after = () if private.in_transform() else after
        with private.outside_transforms():
            self._start_gather(after)
            self._token = self._start_graph()

    def serves(self, shards: Sequence[Tensor], dtypes: Sequence[torch.dtype]) -> bool:
        """Whether this call gathers the present values of those shards."""
        same = len(shards) == len(self.shards) and all(a is b for a, b in zip(shards, self.shards, strict=True))
        return same and dtypes == self._dtypes and self._stamps == [stamp(shard) for shard in shards]

    @contextmanager
    def running(self, *, keep: bool = False) -> Iterator[Sequence[Tensor]]:
        """Give the whole parameters. With `keep`, a backward pass that follows at once need not gather them again."""
        running, recording = self.exchange.running, torch.is_grad_enabled()
        token, self._token = self._token, None
        with private.outside_transforms():
            wholes = _Gather.apply(self, self._start_graph() if token is None else token)  # type: ignore[no-untyped-call]
        self._around = list(running)
        # torch.func allows no saved-tensor hooks, so there the whole parameters stay until the backward pass.
        hooked = recording and self.exchange.group is not None and not private.in_transform()
        if hooked:
            self._versions = [shard._version for shard in self.shards]
            for index, whole in enumerate(wholes):
                vars(whole)[SOURCE] = SavedParameter(self, index)
        running.append(self)
        try:
            with dropping_parameters() if hooked else nullcontext():
                yield wholes
        finally:
            running.pop()
            if keep and hooked:
                self.exchange.held.add(self)
            else:
                self.release()

    def watch(self, outputs: object, before: Call | None) -> bool:
        """Gather again when the backward pass reaches these outputs, whichever parameters this rank then needs.

        `before` is prefetched then. Returns whether any output is part of the graph.
        """
        tensors = [each for each in pytree.tree_leaves(outputs) if isinstance(each, Tensor) and each.grad_fn]
        if not (tensors and self._versions):
            return False
        self._before = before
        for tensor in tensors:
            tensor.register_hook(self._enter_backward)
        return True

    def release(self) -> None:
        if self._gathering:
            with private.outside_transforms():
                self._gathering()
        self._gathering = self._wholes = self._token = None
        self.exchange.held.discard(self)

    def _start_graph(self) -> Tensor | None:
        if torch.is_grad_enabled() and any(shard.requires_grad for shard in self.shards):
            return cast(Tensor, _Start.apply(self, *self.shards))  # type: ignore[no-untyped-call]
        return None

    def _start_gather(self, after: object) -> None:
        if self._wholes is None and self._gathering is None:
            self.exchange.agreement.note("gather", self._names())
            with self._plainly():
                parts = [local_of(shard).to(dtype) for shard, dtype in zip(self.shards, self._dtypes, strict=True)]
                self._gathering = self.exchange.start_gather(self.shardings, parts, after)

    def _gathered(self) -> list[Tensor]:
        if self._gathering:
            with torch.no_grad():
                self._wholes, self._gathering = self._gathering(), None
        return cast("list[Tensor]", self._wholes)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _enter_backward(self, gradient: Tensor | None) -> None:
        if self._backward_id == private.backward_id():
            return
        for outer in self._around:
            outer._enter_backward(gradient)
        self._backward_id = private.backward_id()
        self._hold(gradient)
        if self._before and self.exchange.prefetches:
            self._before._start_gather(gradient)
            self.exchange.held.add(self._before)

    def _hold(self, after: object) -> None:
        """Gather for the backward pass, and free the calls that it has left."""
        self.exchange.agreement.enter_backward()
        for other in list(self.exchange.held):
            if other is not self and other is not self._before and other not in self._around:
                other.release()
        self._start_gather(after)
        self.exchange.held.add(self)

    def saved(self, index: int) -> Tensor:
        """A whole parameter that the backward pass needs."""
        if self.shards[index]._version != self._versions[index]:
            raise changed_in_place(f"the parameter {self.shardings[index].name}")
        if private.backward_id() == -1:  # Someone inspects the graph.
            return _gather_once([self.shards[index]], [self._dtypes[index]])[0]
        self._enter_backward(None)
        if self not in self.exchange.held:
            self._hold(None)
        return self._gathered()[index]

    def _names(self) -> Iterator[str]:
        return (sharding.name for sharding in self.shardings)

    @contextmanager
    def _plainly(self) -> Iterator[None]:
        device = self.exchange.device
        casting = torch.amp.is_autocast_available(device.device_type) and torch.is_autocast_enabled(device.device_type)
        with torch.no_grad(), device.autocast(enabled=False) if casting else nullcontext():
            yield


class _Start(torch.autograd.Function):
    """Recorded when the gather starts. For a prefetched block that is before the previous block runs.

    Autograd goes back in the order of recording, so the reduction overlaps with that block's backward pass.
    """

    @staticmethod
    def forward(ctx: Any, call: Call, *shards: Tensor) -> Tensor:
        ctx.call = call
        return torch.empty(0, device=call.exchange.device.torch_device)

    @staticmethod
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor | None, ...]:
        call = ctx.call
        (waiting, used), call._reducing = call._reducing, None
        locals_, gradients = iter(waiting()), []
        for shard, sharding, trainable, counts in zip(
            call.shards, call.shardings, ctx.needs_input_grad[1:], used, strict=True
        ):
            gradient = None
            if trainable:
                gradient = sharding.wrap(next(locals_).to(shard.dtype))
                call.exchange.agreement.note_gradient(sharding.name, shard, None if counts else gradient)
            gradients.append(gradient if counts else None)
        return None, *gradients


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: Call, token: Tensor | None) -> tuple[Tensor, ...]:
        # New tensors, so that none is a view of a buffer, and the call refers to no part of the graph.
        wholes = tuple(whole.detach() for whole in call._gathered())
        ctx.call, ctx.trainable = call, [shard.requires_grad for shard in call.shards]
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(*(whole for whole, each in zip(wholes, ctx.trainable, strict=True) if not each))
        return wholes

    @staticmethod
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[None, Tensor]:
        call, trainable = ctx.call, [index for index, each in enumerate(ctx.trainable) if each]
        if torch.is_grad_enabled():
            raise UnsupportedError(
                f"create_graph=True cannot differentiate the gradients of {list_names(call._names())}, because shard() "
                "reduces them as they arrive. Gradients of the inputs can be differentiated. For those of the "
                "parameters, use device.data_parallel()."
            )
        call.exchange.agreement.enter_backward()
        call.exchange.agreement.note("reduce", call._names())
        call.release()
        with call._plainly():
            waiting = call.exchange.start_reduce(
                [call.shardings[i] for i in trainable], [filtered(gradients[i]) for i in trainable]
            )
        call._reducing = waiting, [gradient is not None for gradient in gradients]
        return None, torch.empty(0, device=call.exchange.device.torch_device)


def gathered_part(whole: DTensor) -> Tensor:
    """The local part of a gathered parameter that tensor parallelism splits. Unlike `to_local()`'s, it is not kept."""
    part: Tensor = _LocalPart.apply(whole)  # type: ignore[no-untyped-call]
    part.__class__ = Cast
    if source := vars(whole).get(SOURCE):
        vars(part)[SOURCE] = source._replace(local=True)
    return part


class _LocalPart(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, whole: DTensor) -> Tensor:
        ctx.wrap = partial(
            whole.from_local,
            device_mesh=whole.device_mesh,
            placements=whole.placements,
            shape=whole.shape,
            stride=whole.stride(),
        )
        return whole.to_local().detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return cast(Tensor, ctx.wrap(gradient))


def local_of(shard: Tensor) -> Tensor:
    return cast(Tensor, cast(Sharding, sharding_of(shard)).local_of(shard))


def stamp(shard: Tensor) -> tuple[int, int]:
    """Changes whenever the shard's values do, also through `.data`."""
    local = local_of(shard)
    return id(local), 0 if local.is_inference() else local._version


@torch.no_grad()
def _gather_once(shards: Sequence[Tensor], dtypes: Sequence[torch.dtype]) -> Sequence[Tensor]:
    with Call(shards, dtypes).running() as wholes:
        return wholes


@torch.no_grad()
def keep_changes(shards: Sequence[Tensor], changed: Sequence[Tensor]) -> None:
    """Store what a forward pass wrote into its gathered parameters, as `Embedding(max_norm=)` does.

    Ranks see different data, so an element becomes the mean over those ranks that changed it.
    """
    before = _gather_once(shards, [each.dtype for each in changed])
    for shard, old, new in zip(shards, before, changed, strict=True):
        sharding, local, differs = cast(Sharding, sharding_of(shard)), local_of(shard), new != old
        changes = [torch.where(differs, new, 0), differs.to(new.dtype)]
        total, share = sharding.exchange.start_reduce([sharding] * 2, changes)()
        local.copy_(torch.where(share > 0, total / share, local))

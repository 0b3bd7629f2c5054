"""The gradients of one update of `accumulate`: finding them, scaling them, and averaging those that no wrapper does."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import TYPE_CHECKING, Any, Literal, cast
from weakref import WeakValueDictionary

import torch
from torch import Tensor, nn

import accelerators._compat.data  # noqa: F401
from accelerators._runtime.gradients import note_equal
from accelerators.distributed.layout.dtensors import is_dtensor
from accelerators.errors import ArgumentError
from accelerators.protocol import Group
from accelerators.protocol._parallel import live_wrappers

if TYPE_CHECKING:
    from accelerators.distributed.group import TorchGroup

Leaves = WeakValueDictionary[int, Tensor]
"""By id. A leaf can be one batch's activation, which must not be kept alive."""


def leaves_of(loss: Tensor) -> list[Tensor]:
    """The tensors whose `grad` a backward pass from the loss fills."""
    nodes: list[Any] = [loss.grad_fn]
    seen, leaves = {loss.grad_fn, None}, []
    for node in nodes:
        if not (edges := node.next_functions) and hasattr(node, "variable"):
            leaves.append(node.variable)
        for each, _ in edges:
            if each not in seen:
                seen.add(each)
                nodes.append(each)
    return leaves


def versions(leaves: Iterable[Tensor]) -> list[tuple[int, int] | None]:
    """Differs after any change to the gradients, and does not wait for the device."""
    return [None if (grad := leaf.grad) is None else (id(grad), grad._version) for leaf in leaves]


class Gradients:
    """All that the losses of one update reach.

    Args:
        model: What `accumulate` was given.
        group: The ranks that get different batches.
        inputs: The leaves that earlier updates took for a batch's own, and so did not average.
        earlier: What to do with gradients that exist already: "add" them at the end, "continue" with them because they
            are a restored part of this update, or "drop" them.
    """

    def __init__(
        self, model: nn.Module, group: Group | None, inputs: Leaves, earlier: Literal["add", "continue", "drop"]
    ) -> None:
        self._group, self._earlier_inputs, self._earlier = group, inputs, earlier
        self._own = [each for each in model.parameters() if each.requires_grad]
        self.has_float16 = any(each.dtype == torch.float16 for each in self._own)
        wrapped = (each for wrapper in live_wrappers() if wrapper is not model for each in wrapper.parameters())
        self._other_wrappers = [each for each in wrapped if each.requires_grad]
        self._wrapped = set(map(id, self._other_wrappers + (self._own if hasattr(model, "no_sync") else [])))
        self._leaves: Leaves = WeakValueDictionary()
        self._inputs: Leaves = WeakValueDictionary()
        self._set_aside: list[tuple[Tensor, Tensor]] = []
        self._factor: Tensor | None = None
        """The product of all factors so far, which a restored gradient that is found late has missed."""
        self._versions: tuple[list[Tensor], list[Any]] | None = None

    def unchanged(self) -> bool:
        """Whether the gradients are as the latest backward pass left them."""
        return self._versions is None or versions(self._versions[0]) == self._versions[1]

    def allow_change(self) -> None:
        self._versions = None

    def backward(self, loss: Tensor, factor: Tensor | None, keep: Tensor | None, rows: int) -> None:
        """Multiply the gradients so far by `factor`, and add those of the loss, unless `keep` is false."""
        reached = leaves_of(loss)
        if factor is not None:
            _multiply(self._leaves.values(), factor)
            self._factor = factor if self._factor is None else self._factor * factor
        self._admit(self._own + reached, rows)
        # A reentrant checkpoint hides its parameters from the graph, so only the result shows if they were reached.
        unsure = [each for each in self._other_wrappers if id(each) not in self._leaves]
        if self._earlier == "continue":
            self._admit([each for each in unsure if each.grad is not None], rows)
        held = [(each, each.grad) for each in unsure if id(each) not in self._leaves]
        for each, _ in held:
            each.grad = None
        with nullcontext() if keep is None else _kept_only_if(keep, self._own + reached):
            torch.autograd.backward(loss)
        for each, grad in held:
            if each.grad is None:
                each.grad = grad
            else:
                self._leaves[id(each)] = each
                if grad is not None and self._earlier == "add":
                    self._set_aside.append((each, grad))
        lasting = [leaf for key, leaf in self._leaves.items() if key not in self._inputs and leaf.grad is not None]
        self._versions = lasting, versions(lasting)

    @torch.no_grad()
    def average(self) -> None:
        """Average what no wrapper does. Doing so twice changes nothing."""
        if self._group is None:
            return
        own = set(map(id, self._own))
        bare = [each for key, each in self._leaves.items() if key not in self._wrapped and key not in self._inputs]
        bare = [each for each in bare if not is_dtensor(each) and (id(each) in own or each.grad is not None)]
        if not cast("TorchGroup", self._group).maximum("accumulate", [len(bare)])[0]:
            return
        shapes, used = [tuple(each.shape) for each in bare], [each.grad is not None for each in bare]
        reports = self._group.all_gather_object((shapes, used))
        for rank, (other, _) in enumerate(reports):
            if other != reports[0][0]:
                raise ArgumentError(
                    f"Outside the wrapped model, the loss reaches tensors of the shapes {reports[0][0]} on rank 0, but "
                    f"{other} on rank {rank}, so their gradients cannot be averaged. Put them in the wrapped module."
                )
        grads = []
        for leaf, *uses in zip(bare, *(used for _, used in reports), strict=True):
            if any(uses):
                leaf.grad = torch.zeros_like(leaf) if leaf.grad is None else leaf.grad
                grads.append(leaf.grad)
        for grad, mean in zip(grads, self._group.all_reduce(grads, "mean"), strict=True):
            grad.copy_(mean)
        note_equal(bare)

    @torch.no_grad()
    def finish(self) -> None:
        self.average()
        for leaf in self._inputs.values() if self._group else ():
            if leaf.grad is not None and self._group:
                leaf.grad.div_(self._group.world_size)  # Its loss was scaled for a mean over the ranks.
        self._earlier_inputs.update(self._inputs)
        for leaf, grad in self._set_aside:
            leaf.grad = grad if leaf.grad is None else leaf.grad.add_(grad)
        self._set_aside = []
        lasting = self._versions[0] if self._versions else []
        self._versions = lasting, versions(lasting)

    def _admit(self, leaves: list[Tensor], rows: int) -> None:
        for leaf in leaves:
            if (key := id(leaf)) in self._leaves:
                self._inputs.pop(key, None)  # It has outlived its batch.
                continue
            if self._group and key in self._earlier_inputs:
                raise ArgumentError(
                    f"A tensor of the shape {tuple(leaf.shape)} that requires a gradient has a row for each sample, so "
                    "the last update took it for an input, and did not average its gradient. Make it an nn.Parameter."
                )
            self._leaves[key] = leaf
            if not isinstance(leaf, nn.Parameter) and leaf.dim() > 1 and len(leaf) == rows:
                self._inputs[key] = leaf
            if leaf.grad is None:
                continue
            if self._earlier == "continue":
                if self._factor is not None:
                    _multiply([leaf], self._factor)
                continue
            if self._earlier == "add":
                self._set_aside.append((leaf, leaf.grad.clone()))  # It may be a view of a bucket that DDP refills.
            leaf.grad = None


@torch.no_grad()
def _multiply(leaves: Iterable[Tensor], factor: Tensor) -> None:
    for leaf in leaves:
        if (grad := leaf.grad) is not None:
            grad = grad.to_local() if is_dtensor(grad) else grad
            grad.mul_(factor if factor.device == grad.device else factor.to(grad.device))


@contextmanager
def _kept_only_if(keep: Tensor, leaves: list[Tensor]) -> Iterator[None]:
    """Filter this rank's gradients before they are mixed with any others."""
    from accelerators.distributed.fsdp.exchange import before_reduction, sharding_of  # A slow import.

    where = functools.partial(_where, keep)
    with before_reduction(where), ExitStack() as hooks:
        for leaf in {id(each): each for each in leaves if sharding_of(each) is None}.values():
            hooks.callback(cast(Any, leaf).register_hook(where).remove)
        yield


def _where(keep: Tensor, grad: Tensor) -> Tensor:
    keep = keep.to(grad.device)
    if not grad.is_sparse:
        return torch.where(keep, grad, 0)
    grad = grad.coalesce()
    return torch.sparse_coo_tensor(grad.indices(), torch.where(keep, grad.values(), 0), grad.shape)

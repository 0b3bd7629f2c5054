"""Averaging a sharded module's gradients, and giving torch's `clip_grad_norm_` their whole norm."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
import torch_xla.core.xla_model as xm
from torch import Tensor
from torch_xla.distributed.fsdp.utils import BucketizedReduceScatter

Groups = list[list[int]] | None

_BUCKET_MB = 32


class Reducer(BucketizedReduceScatter):  # type: ignore[misc]
    """FSDP's reduce-scatter, followed by a sum over the replicas. Each collective names all sibling groups."""

    def __init__(self, rank: int, world_size: int, replicas: int) -> None:
        size = world_size // replicas
        neighbours = [list(range(first, first + size)) for first in range(0, world_size, size)]
        super().__init__(_BUCKET_MB, shard_count=size, groups=neighbours if replicas > 1 else None, pin_layout=False)
        self.scale = 1 / world_size
        self.shard_rank = rank % size
        self._counterparts = [list(ranks) for ranks in zip(*neighbours, strict=True)] if replicas > 1 else None

    def __call__(self, gradient: Tensor, done: Callable[[Tensor], None]) -> None:
        def add_replicas(part: Tensor) -> None:
            done(xm.all_reduce(xm.REDUCE_SUM, part, groups=self._counterparts, pin_layout=False))

        super().__call__(gradient, add_replicas if self._counterparts else done)

    @torch.no_grad()
    def finish(self, shards: Iterable[Tensor], replicated: Iterable[Tensor]) -> None:
        """End a backward pass."""
        # What earlier passes left in these is the same on every rank, so averaging it again changes nothing.
        if whole := [each.grad for each in replicated if each.grad is not None and each.numel()]:
            xm.all_reduce(xm.REDUCE_SUM, whole, scale=self.scale, pin_layout=False)
        for shard in shards:
            if shard.grad is not None:
                ShardGradient.mark(shard.grad, self.groups)


class ShardGradient(Tensor):
    """A shard's gradient. The calls by which `clip_grad_norm_` measures it are collectives, and cover all shards.

    Those are `torch.linalg.vector_norm` in torch's version, and `torch.norm` or `abs().max()` in the one that torch_xla
    puts in its place. Any other operation, `.data` included, sees this rank's part and returns a plain tensor.
    """

    _groups: Groups

    @classmethod
    def mark(cls, tensor: Tensor, groups: Groups) -> None:
        tensor.__class__ = cls
        vars(tensor)["_groups"] = groups

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        with torch._C.DisableTorchFunctionSubclass():
            result = func(*args, **kwargs)
        if not args or not isinstance(args[0], cls):
            return result
        groups = args[0]._groups
        if func in (Tensor.detach, Tensor.abs):
            cls.mark(result, groups)
        elif func is Tensor.max and len(args) == 1 and not kwargs:
            return _join_norms(result, math.inf, groups)
        elif func in (torch.norm, torch.linalg.vector_norm) and len(args) <= 2 and kwargs.get("dim") is None:
            order = args[1] if len(args) == 2 else kwargs.get("p", kwargs.get("ord"))
            return _join_norms(result, 2 if order in (None, "fro") else float(order), groups)
        return result


def _join_norms(norm: Tensor, order: float, groups: Groups) -> Tensor:
    # Padding is zero, which adds nothing to a norm of positive order.
    whole: Tensor
    if order == math.inf:
        whole = xm.all_reduce(xm.REDUCE_MAX, norm, groups=groups, pin_layout=False)
    elif order == 0:
        whole = xm.all_reduce(xm.REDUCE_SUM, norm, groups=groups, pin_layout=False)
    else:
        whole = xm.all_reduce(xm.REDUCE_SUM, norm**order, groups=groups, pin_layout=False) ** (1 / order)
    return whole

"""Shards and collectives on an eager device. The shards are DTensors, laid out as torch's `fully_shard` has them."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, cast

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate

from accelerators._compat import dtensor as private
from accelerators._compat.fsdp import allow_foreach
from accelerators.distributed.fsdp.exchange import Exchange, Sharding, Waiting
from accelerators.distributed.fsdp.install import can_split
from accelerators.distributed.fsdp.tensor import Shard
from accelerators.distributed.layout.boxes import layout_of
from accelerators.protocol import Device, Group

# torch 2.13 renamed both.
_all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
_reduce_scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor


class DTensorShard(Shard, DTensor):
    def _become(self, other: Shard) -> None:
        super()._become(other)
        self._spec = cast(DTensor, other)._spec


allow_foreach(DTensorShard)


@dataclass(frozen=True, eq=False)
class _Rows(Sharding):
    """Tensor parallelism cuts first, if it does, and the ranks of the last axis take equal runs of the rows left."""

    stored: torch.dtype
    mesh: DeviceMesh
    placements: tuple[Any, ...]
    gathered: tuple[int, ...]
    """The shape that a gather gives."""
    padded: int
    """How many elements each rank sends."""
    split: DTensor | None
    """On meta: the parameter as tensor parallelism gave it."""
    _specs: dict[torch.dtype, Any] = field(default_factory=dict)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def wrap(self, local: Tensor) -> Tensor:
        if (spec := self._specs.get(local.dtype)) is None:
            spec = self._specs[local.dtype] = private.spec(self.mesh, self.placements, self.layout.whole, local.dtype)
        shard = cast(DTensorShard, DTensorShard.__new__(DTensorShard, local, spec, requires_grad=False))
        shard._sharding = self
        return shard

    def local_of(self, tensor: Tensor) -> Tensor | None:
        if not isinstance(tensor, DTensor):
            return None
        spec = tensor._spec
        alike = vars(tensor).get("_sharding") is self or (
            (spec.shape, spec.placements, spec.mesh) == (self.layout.whole, self.placements, self.mesh)
        )
        return tensor._local_tensor if alike else None

    @property
    def holders(self) -> tuple[dist.ProcessGroup, ...]:
        return tuple(self.mesh.get_group(axis) for axis, each in enumerate(self.placements) if not each.is_replicate())

    def as_parameter(self, gathered: Tensor) -> Tensor:
        if (split := self.split) is None:
            return gathered
        return DTensor.from_local(
            gathered, split.device_mesh, split.placements, shape=split.shape, stride=split.stride()
        )

    def as_gathered(self, gradient: Tensor) -> Tensor:
        if (split := self.split) is None:
            return gradient.to_dense() if gradient.is_sparse else gradient
        if not isinstance(gradient, DTensor):
            return layout_of(split).cut(gradient.cpu().__getitem__, gradient.dtype).to(gradient.device)
        # The gradient of a replicated parameter may be a sum that is still to be taken.
        return gradient.redistribute(placements=split.placements).to_local()


class MeshExchange(Exchange):
    prefetches = True

    def __init__(self, device: Device, group: Group, mesh: DeviceMesh) -> None:
        super().__init__(device, group)
        self._mesh, self._count = mesh, mesh.size(mesh.ndim - 1)
        self._groups = [mesh.get_group(axis) for axis in range(mesh.ndim)]
        self._joined: dict[DeviceMesh, DeviceMesh] = {}

    def plan(self, name: str, parameter: Tensor, dtype: torch.dtype | None) -> Sharding | None:
        if not can_split(parameter):
            return None
        mesh, given = self._mesh, layout_of(parameter, name=name)
        split = cast(DTensor, parameter.detach()) if isinstance(parameter, DTensor) else None
        placements = (*[Replicate()] * (mesh.ndim - 1), *private.rows_after(split))
        if split is not None:
            if split.device_mesh not in self._joined:
                self._joined[split.device_mesh] = private.join_meshes(mesh, split.device_mesh)
            mesh = self._joined[split.device_mesh]
        layout = given.chunk_rows(self._count, self._mesh.get_local_rank(self._mesh.ndim - 1))
        padded = -(-given.local[0] // self._count) * math.prod(given.local[1:])
        return _Rows(self, name, layout, dtype, parameter.dtype, mesh, placements, given.local, padded, split)

    def start_gather(self, shardings: Sequence[Any], parts: Sequence[Tensor], after: object) -> Waiting:
        if self._mesh.size() == 1:  # Tensor parallelism has all the ranks.
            return lambda: [each.as_parameter(part) for each, part in zip(shardings, parts, strict=True)]
        buckets, started = defaultdict(list), []
        for index, part in enumerate(parts):
            buckets[part.dtype].append(index)
        for dtype, indices in buckets.items():
            own = torch.cat([_padded(parts[i], shardings[i].padded) for i in indices]).to(self.device.torch_device)
            own = own.view(torch.uint8) if dtype.itemsize == 1 else own  # Backends do not know float8.
            everyone = own.new_empty(self._count * len(own))
            work = _all_gather(everyone, own, group=self._groups[-1], async_op=True)
            started.append((work, everyone if everyone.dtype is dtype else everyone.view(dtype), indices))

        def wait() -> list[Tensor]:
            wholes = list(parts)
            for work, everyone, indices in started:
                work.wait()
                columns = everyone.view(self._count, -1).split([shardings[i].padded for i in indices], dim=1)
                for index, rows in zip(indices, columns, strict=True):
                    whole = _unpadded(rows.flatten(), shardings[index].gathered).to(parts[index].device)
                    wholes[index] = shardings[index].as_parameter(whole)
            return wholes

        return wait

    def start_reduce(self, shardings: Sequence[Any], gradients: Sequence[Tensor | None]) -> Waiting:
        wide = any(each.stored is torch.float64 for each in shardings)
        sizes, dtype = [each.padded for each in shardings], torch.float64 if wide else torch.float32
        everyone = torch.empty(self._count, sum(sizes), dtype=dtype, device=self.device.torch_device)
        for sharding, gradient, columns in zip(shardings, gradients, everyone.split(sizes, dim=1), strict=True):
            if gradient is None:
                columns.zero_()
            else:
                columns.copy_(_padded(sharding.as_gathered(gradient), columns.numel()).view(columns.shape))
        own, work = everyone.flatten(), None
        if self._count > 1:
            own = everyone.new_empty(sum(sizes))
            # A sum, since several backends have no average.
            work = _reduce_scatter(own, everyone.flatten(), group=self._groups[-1], async_op=True)

        def wait() -> list[Tensor]:
            if work:
                work.wait()
            for replicas in self._groups[:-1]:
                dist.all_reduce(own, group=replicas)
            parts = own.div_(self._mesh.size()).split(sizes)
            return [_unpadded(part, each.layout.local) for part, each in zip(parts, shardings, strict=True)]

        return wait

    def average(self, tensor: Tensor) -> Tensor:
        return self.add_up(tensor, self._groups) / self._mesh.size()

    def add_up(self, tensor: Tensor, holders: Sequence[dist.ProcessGroup]) -> Tensor:
        total = tensor.flatten().clone()
        for group in holders:
            dist.all_reduce(torch.view_as_real(total) if total.is_complex() else total, group=group)
        return total.view(tensor.shape)

    def describe_view(self, view: Tensor, whole: Tensor) -> Callable[[Tensor], Tensor] | None:
        spec = view._spec if isinstance(view, DTensor) else None
        view, whole = (each._local_tensor if isinstance(each, DTensor) else each for each in (view, whole))
        # Taking a DTensor's view may have moved data between ranks.
        if view.dtype is not whole.dtype or (spec and view.untyped_storage() is not whole.untyped_storage()):
            return None
        place = view.shape, view.stride(), view.storage_offset()

        def take(again: Any) -> Tensor:
            if spec is None:
                return cast(Tensor, again.as_strided(*place))
            return DTensor(again._local_tensor.as_strided(*place), spec, requires_grad=False)

        return take


def _padded(tensor: Tensor, size: int) -> Tensor:
    flat = tensor.flatten()
    return flat if len(flat) == size else F.pad(flat, (0, size - len(flat)))


def _unpadded(flat: Tensor, shape: tuple[int, ...]) -> Tensor:
    size = math.prod(shape)
    return (flat if len(flat) == size else flat[:size]).view(shape)

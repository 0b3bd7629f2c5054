"""`Group.all_gather`: one collective for all host data, and one per dtype on the device."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch

from accelerators.distributed.collectives import objects
from accelerators.distributed.collectives.byte_buffer import Crate, Shapes
from accelerators.distributed.collectives.flat_tree import Parcel, by_dtype, flatten
from accelerators.distributed.collectives.routing import Routes
from accelerators.distributed.exact import copy
from accelerators.distributed.transport.channels import Links
from accelerators.distributed.transport.communicator import Wire
from accelerators.errors import CollectiveError, DTypeError


def all_gather(links: Links, device: torch.device, parcel: Parcel, uneven: bool) -> tuple[dict[str, Any], list[Shapes]]:
    """The results by path, and every rank's shapes."""
    wire = links.device_wire
    own: Shapes = {path: tuple(tensor.shape) or (1,) for path, tensor in parcel.tensors.items()}
    shapes = _exchange_shapes(links.host_wire, parcel, own) if uneven else [own] * wire.size
    routes = Routes(parcel, device, lambda tensor: copy.can_gather(wire.policy, tensor.dtype))
    results = _on_host(links.host_wire, parcel, routes.on_host, shapes) if routes.on_host or parcel.numbers else {}
    for bucket in by_dtype(routes.on_device).values():
        results |= _on_device(wire, bucket, shapes)
    return results | routes.homeward(results), shapes


def _exchange_shapes(wire: Wire, parcel: Parcel, own: Shapes) -> list[Shapes]:
    seals, shapes = zip(*objects.gather(wire, (parcel.seal(), own)), strict=True)
    if len(set(seals)) > 1:
        parcel.compare(wire, "all_gather")
    return list(shapes)


def _on_host(wire: Wire, parcel: Parcel, tensors: dict[str, torch.Tensor], shapes: list[Shapes]) -> dict[str, Any]:
    crates = [Crate(parcel, tensors, each) for each in shapes]
    rows = wire.gather(crates[wire.rank].pack(max(crate.size for crate in crates)))
    received = list(zip(crates, rows, strict=True))
    if len({crate.seal(row) for crate, row in received}) > 1:
        try:
            parcel.compare(wire, "all_gather")
        except CollectiveError as error:
            raise CollectiveError(f"{error} If only the first dimension differs, pass uneven=True.") from None
    numbers = [crate.numbers(row) for crate, row in received]
    results = {path: _as_tensor(path, [each[path] for each in numbers]) for path in parcel.numbers}
    return results | {path: torch.cat([crate.tensor(row, path) for crate, row in received]) for path in tensors}


def _as_tensor(path: str, numbers: list[Any]) -> torch.Tensor:
    if None in numbers:
        raise DTypeError(f"{path} on rank {numbers.index(None)} does not fit in int64. Use all_gather_object for it.")
    kinds = set(map(type, numbers))
    dtype = torch.float64 if float in kinds else torch.int64 if int in kinds else torch.bool
    return torch.tensor(numbers, dtype=dtype, device="cpu")


def _on_device(wire: Wire, bucket: dict[str, torch.Tensor], shapes: list[Shapes]) -> dict[str, torch.Tensor]:
    """Each tensor takes the room of its longest version, so that all ranks cut the rows at the same places."""
    rooms = {path: max(math.prod(each[path]) for each in shapes) for path in bucket}
    padded = []
    for path, tensor in bucket.items():
        padded.append(tensor)
        if spare := rooms[path] - tensor.numel():
            padded.append(tensor.new_zeros(spare))
    columns = copy.gather(wire, flatten(padded)).split(list(rooms.values()), dim=1)
    results = {}
    for path, column in zip(bucket, columns, strict=True):
        lengths = [math.prod(each[path]) for each in shapes]
        if min(lengths) < rooms[path]:
            column = torch.cat([row[:length] for row, length in zip(column, lengths, strict=True)])
        results[path] = column.reshape(sum(each[path][0] for each in shapes), *shapes[0][path][1:])
    return results


class _Gathered(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gathered: list[torch.Tensor], rows: list[slice], add_up: Any, *inputs: torch.Tensor) -> Any:
        ctx.rows, ctx.add_up, ctx.shapes = rows, add_up, [tensor.shape for tensor in inputs]
        return tuple(tensor.clone() for tensor in gathered)

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> Any:
        parts = zip(ctx.add_up(gradients), ctx.rows, ctx.shapes, strict=True)
        return None, None, None, *(total[rows].reshape(shape) for total, rows, shape in parts)


def attach_gradients(
    parcel: Parcel, results: dict[str, Any], shapes: list[Shapes], rank: int, add_up: Callable[[Any], Any]
) -> dict[str, torch.Tensor]:
    """The gathered tensors, made so that each rank's input gets the sum of all ranks' gradients for its rows."""
    inputs = {path: tensor for path, tensor in parcel.tensors.items() if tensor.requires_grad}
    if not inputs:
        return {}
    starts = {path: sum(each[path][0] for each in shapes[:rank]) for path in inputs}
    rows = [slice(start, start + shapes[rank][path][0]) for path, start in starts.items()]
    apply: Any = _Gathered.apply
    attached = apply([results[path] for path in inputs], rows, add_up, *inputs.values())
    return dict(zip(inputs, attached, strict=True))

"""`Group.broadcast`: one collective for all host data, and one per dtype on the device."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch

from accelerators.distributed.collectives import objects
from accelerators.distributed.collectives.byte_buffer import Crate
from accelerators.distributed.collectives.flat_tree import Parcel, by_dtype, flatten, unflatten
from accelerators.distributed.collectives.routing import Routes
from accelerators.distributed.exact import copy
from accelerators.distributed.transport.channels import Links
from accelerators.distributed.transport.communicator import Wire
from accelerators.errors import CollectiveError


def broadcast(links: Links, device: torch.device, parcel: Parcel, src: int) -> Any:
    wire = links.device_wire
    routes = Routes(parcel, device, partial(copy.can_broadcast, wire))
    results = _on_host(links.host_wire, parcel, routes.on_host, src) if routes.on_host or parcel.numbers else {}
    for bucket in by_dtype(routes.on_device).values():
        results |= unflatten(copy.broadcast(wire, flatten(bucket.values()), src), bucket)
    return parcel.rebuild(results | routes.homeward(results))


def _on_host(wire: Wire, parcel: Parcel, tensors: dict[str, torch.Tensor], src: int) -> dict[str, Any]:
    crate = Crate(parcel, tensors, {path: tensor.shape for path, tensor in tensors.items()})
    buffer = wire.broadcast(crate.pack(crate.size), src)
    # A broadcast tells the source nothing, and it must not go on alone.
    if parcel.is_nest and objects.first_failure(wire, None if crate.seal(buffer) == parcel.seal() else "differs"):
        parcel.compare(wire, "broadcast")
    if crate.seal(buffer) != parcel.seal():
        raise CollectiveError(f"Rank {src} broadcast another shape or dtype than this rank passed. Pass the same.")
    numbers = crate.numbers(buffer)
    if None in numbers.values():
        numbers = objects.broadcast(wire, parcel.numbers, src)
    return numbers | {path: crate.tensor(buffer, path).clone() for path in tensors}

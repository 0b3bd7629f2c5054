"""`Group.all_reduce`: one collective per dtype."""

from __future__ import annotations

from functools import lru_cache
from typing import Any

import torch

from accelerators._utils.tensors import dtype_name, dtype_named, out_of_range
from accelerators.distributed.collectives import scalars
from accelerators.distributed.collectives.flat_tree import Parcel, by_dtype, flatten, unflatten
from accelerators.distributed.collectives.routing import Routes
from accelerators.distributed.exact import reduce as exact
from accelerators.distributed.transport.channels import Links
from accelerators.distributed.transport.communicator import Wire
from accelerators.errors import CollectiveError, DTypeError
from accelerators.protocol import Device

_HOLD_A_SEAL = (torch.float32, torch.int64, torch.float64, torch.int32)
# gloo aborts the process when buffers differ in length. With padding, a few keys too many reach the seal's check.
_PADDED_TO = 256


def all_reduce(links: Links, device: Device, parcel: Parcel, op: str) -> Any:
    if op in ("min", "max") and (path := next((p for p, t in parcel.tensors.items() if t.is_complex()), None)):
        raise CollectiveError(f"{path} is complex, so it has no {op}. Reduce its parts or its magnitude.")
    wire = links.device_wire
    routes = Routes(parcel, device.torch_device, lambda tensor: exact.can_reduce(wire.policy, tensor.dtype))
    results = _on_host(links.host_wire, parcel, routes.on_host, op) if routes.on_host or parcel.numbers else {}
    for bucket in by_dtype(routes.on_device).values():
        results |= unflatten(exact.reduce(wire, flatten(bucket.values()), op), bucket)
    if op == "sum" and wire.policy.narrowed:
        results |= _checked_sums(device, parcel, results)
    return parcel.rebuild(results | routes.homeward(results))


def _on_host(wire: Wire, parcel: Parcel, tensors: dict[str, torch.Tensor], op: str) -> dict[str, Any]:
    buckets = by_dtype(tensors)
    results: dict[str, Any] = {}
    if parcel.numbers:
        values = list(parcel.numbers.values())
        reduced = _reduce_sealed(wire, parcel, scalars.encode(values, op, wire.size), scalars.wire_op(op), raw=True)
        results |= zip(parcel.numbers, scalars.decode(wire, values, reduced, op), strict=True)
    elif parcel.is_nest:
        holder = next((dtype for dtype in _HOLD_A_SEAL if dtype in buckets), None)
        bucket = buckets.pop(holder) if holder else {"": torch.zeros(0)}
        results |= unflatten(_reduce_sealed(wire, parcel, flatten(bucket.values()), op), bucket)
    for bucket in buckets.values():
        results |= unflatten(exact.reduce(wire, flatten(bucket.values()), op), bucket)
    return results


def _reduce_sealed(wire: Wire, parcel: Parcel, flat: torch.Tensor, op: str, *, raw: bool = False) -> torch.Tensor:
    digits = _seal_digits(parcel.seal(), flat.dtype)
    sealed = torch.cat([digits, flat, flat.new_zeros(-(len(digits) + len(flat)) % _PADDED_TO)])
    reduced = wire.reduce(sealed, op) if raw else exact.reduce(wire, sealed, op)
    if reduced[: len(digits)].tolist() != (digits * wire.size if op == "sum" else digits).tolist():
        parcel.compare(wire, "all_reduce")
        raise CollectiveError("The ranks disagree on all_reduce's op. All must pass the same.")
    return reduced[len(digits) : len(digits) + len(flat)]


@lru_cache(maxsize=64)
def _seal_digits(seal: bytes, dtype: torch.dtype) -> torch.Tensor:
    """Each byte and its complement, so that a minimum or maximum equals them only if every rank's do."""
    return torch.tensor([*seal, *(255 - byte for byte in seal)], dtype=dtype, device="cpu")


def _checked_sums(device: Device, parcel: Parcel, results: dict[str, Any]) -> dict[str, torch.Tensor]:
    """Sums that were finished on the host go back to the device only if its narrower storage holds them."""
    policy, checked = device.dtypes, {}
    for path, tensor in parcel.tensors.items():
        if not tensor.is_cpu and exact.outgrows_storage(policy, tensor.dtype, "sum"):
            stored = policy.narrowed[dtype_name(tensor.dtype)]
            value = out_of_range(results[path], dtype_named(stored))
            if value is not None and not device.dry_run:
                raise DTypeError(
                    f"The sum of {path} is {value}, but {device.name} stores {dtype_name(tensor.dtype)} as {stored}, "
                    "which cannot hold that. Keep large counters in Python ints or CPU tensors."
                )
            checked[path] = results[path].to(tensor.device)
    return checked

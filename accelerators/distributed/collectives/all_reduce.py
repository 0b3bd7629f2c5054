"""`Group.all_reduce`: one collective per dtype."""

from __future__ import annotations

from functools import lru_cache
from typing import Any

import torch

from accelerators._utils.tensors import dtype_name, dtype_named, out_of_range
from accelerators.distributed.collectives import scalars
from accelerators.distributed.collectives.flat_tree import FlatTree, by_dtype, flatten, unflatten
from accelerators.distributed.collectives.routing import Routes
from accelerators.distributed.exact import reduce as exact
from accelerators.distributed.transport.channels import Channels
from accelerators.distributed.transport.communicator import Communicator
from accelerators.errors import CollectiveError, DTypeError
from accelerators.protocol import Device

_FINGERPRINT_DTYPES = (torch.float32, torch.int64, torch.float64, torch.int32)
# gloo aborts the process when buffers differ in length. Padding lets the fingerprint report small differences.
_PADDED_TO = 256


def all_reduce(channels: Channels, device: Device, tree: FlatTree, op: str) -> Any:
    if op in ("min", "max") and (path := next((p for p, t in tree.tensors.items() if t.is_complex()), None)):
        raise CollectiveError(f"{path} is complex, so it has no {op}. Reduce its parts or its magnitude.")
    communicator = channels.device
    routes = Routes(
        tree, communicator, device.torch_device, lambda tensor: exact.can_reduce(communicator.policy, tensor.dtype)
    )
    results = _on_host(channels.host, tree, routes.on_host, op) if routes.on_host or tree.numbers else {}
    buckets = by_dtype(routes.on_device)
    # A sum that is finished on the host ends a lazy graph. It goes last, so that one graph holds every collective.
    for dtype in sorted(buckets, key=lambda dtype: exact.outgrows_storage(communicator.policy, dtype, op)):
        results |= unflatten(exact.reduce(communicator, flatten(buckets[dtype].values()), op), buckets[dtype])
    if op == "sum" and communicator.policy.narrowed:
        results |= _checked_sums(device, tree, results)
    return tree.rebuild(results | routes.restore_devices(results))


def _on_host(communicator: Communicator, tree: FlatTree, tensors: dict[str, torch.Tensor], op: str) -> dict[str, Any]:
    buckets = by_dtype(tensors)
    results: dict[str, Any] = {}
    if tree.numbers:
        values = list(tree.numbers.values())
        reduced = _reduce_with_fingerprint(
            communicator, tree, scalars.encode(values, op, communicator.size), scalars.backend_op(op), raw=True
        )
        results |= zip(tree.numbers, scalars.decode(communicator, values, reduced, op), strict=True)
    elif tree.is_container:
        holder = next((dtype for dtype in _FINGERPRINT_DTYPES if dtype in buckets), None)
        bucket = buckets.pop(holder) if holder else {"": torch.zeros(0, device="cpu")}
        results |= unflatten(_reduce_with_fingerprint(communicator, tree, flatten(bucket.values()), op), bucket)
    for bucket in buckets.values():
        results |= unflatten(exact.reduce(communicator, flatten(bucket.values()), op), bucket)
    return results


def _reduce_with_fingerprint(
    communicator: Communicator, tree: FlatTree, flat: torch.Tensor, op: str, *, raw: bool = False
) -> torch.Tensor:
    digits = _fingerprint_digits(tree.fingerprint(), flat.dtype)
    tagged = torch.cat([digits, flat, flat.new_zeros(-(len(digits) + len(flat)) % _PADDED_TO)])
    reduced = communicator.reduce(tagged, op) if raw else exact.reduce(communicator, tagged, op)
    if reduced[: len(digits)].tolist() != (digits * communicator.size if op == "sum" else digits).tolist():
        tree.compare(communicator, "all_reduce")
        raise CollectiveError("The ranks disagree on all_reduce's op. All must pass the same.")
    return reduced[len(digits) : len(digits) + len(flat)]


@lru_cache(maxsize=64)
def _fingerprint_digits(fingerprint: bytes, dtype: torch.dtype) -> torch.Tensor:
    """Each byte and its complement. Their minimum or maximum over the ranks is unchanged only if all ranks agree."""
    return torch.tensor([*fingerprint, *(255 - byte for byte in fingerprint)], dtype=dtype, device="cpu")


def _checked_sums(device: Device, tree: FlatTree, results: dict[str, Any]) -> dict[str, torch.Tensor]:
    """Sums that were finished on the host go back to the device only if its narrower storage holds them."""
    policy, checked = device.dtypes, {}
    for path, tensor in tree.tensors.items():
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

"""Moving one flat device tensor between ranks, bit for bit, by whatever route the `DTypePolicy` leaves open."""

from __future__ import annotations

from collections.abc import Callable

import torch

from accelerators._utils.tensors import dtype_name
from accelerators.distributed.exact import integer_split
from accelerators.distributed.exact.reduce import can_split, integer_bits
from accelerators.distributed.transport.communicator import Communicator
from accelerators.dtypes import DTypePolicy

_WIDTH = 22
# Elements that a rank may receive, and throw away, to keep a broadcast on the device.
_MOST_GATHERED = 2**22


def can_gather(policy: DTypePolicy, dtype: torch.dtype) -> bool:
    return dtype_name(dtype) in policy.gatherable or can_split(policy, dtype)


def can_broadcast(communicator: Communicator, tensor: torch.Tensor) -> bool:
    name, policy = dtype_name(tensor.dtype), communicator.policy
    by_gather = name in policy.gatherable and tensor.numel() * communicator.size <= _MOST_GATHERED
    return name in policy.broadcastable or can_split(policy, tensor.dtype) or by_gather


def gather(communicator: Communicator, flat: torch.Tensor) -> torch.Tensor:
    """One row per rank."""
    if dtype_name(flat.dtype) in communicator.policy.gatherable:
        return communicator.gather(flat)
    return _send_limbs(flat, communicator.gather)


def broadcast(communicator: Communicator, flat: torch.Tensor, src: int) -> torch.Tensor:
    def send(values: torch.Tensor) -> torch.Tensor:
        # A backend that broadcasts by summing multiplies the receivers by zero, which leaves their NaNs. The mask is
        # data rather than a branch, so that every rank of a lazy device compiles the same graph.
        receives = torch.tensor([communicator.rank != src], device="cpu").to(values.device)
        return communicator.broadcast(values.masked_fill(receives, 0), src)

    if dtype_name(flat.dtype) in communicator.policy.broadcastable:
        return send(flat)
    if can_split(communicator.policy, flat.dtype):
        return _send_limbs(flat, send)
    return communicator.gather(flat)[src].clone()


def _send_limbs(flat: torch.Tensor, send: Callable[[torch.Tensor], torch.Tensor]) -> torch.Tensor:
    """Small whole numbers in float32 survive a backend that moves data by adding zeros to it."""
    bits = integer_bits(flat.dtype)
    if bits <= _WIDTH:
        return send(flat.to(torch.float32)).to(flat.dtype)
    rows = integer_split.split(flat, bits, _WIDTH)
    received = send(rows.flatten().to(torch.float32)).to(flat.dtype)
    received = received.view(*received.shape[:-1], *rows.shape)
    return integer_split.join(list(received.unbind(-2))[::-1], _WIDTH)

"""Python objects and barriers between hosts. Objects are pickled, so the job belongs on a trusted network."""

from __future__ import annotations

import io
import pickle
from typing import Any

import torch

from accelerators._ops.dtensors import is_dtensor
from accelerators._utils.messages import describe
from accelerators.distributed.transport.communicator import Communicator
from accelerators.errors import CollectiveError


class _Pickler(pickle.Pickler):
    """Left to itself, a device tensor would unpickle onto the sender's device, which is not the receiver's."""

    def persistent_id(self, obj: Any) -> Any:
        if is_dtensor(obj):
            raise TypeError("a DTensor is only this rank's shard; call its full_tensor() on every rank first")
        if isinstance(obj, torch.Tensor) and not obj.is_cpu and not obj.is_meta:
            return id(obj), obj.detach().cpu(), obj.requires_grad, isinstance(obj, torch.nn.Parameter)
        return None


class _Unpickler(pickle.Unpickler):
    def __init__(self, content: bytes, device: torch.device | None) -> None:
        super().__init__(io.BytesIO(content))
        self._device = device
        self._tensors: dict[int, torch.Tensor] = {}

    def persistent_load(self, pid: Any) -> torch.Tensor:
        identity, values, requires_grad, is_parameter = pid
        if identity not in self._tensors:
            tensor = values.to(self._device)
            self._tensors[identity] = (torch.nn.Parameter(tensor, False) if is_parameter else tensor).requires_grad_(
                requires_grad
            )
        return self._tensors[identity]


def gather(communicator: Communicator, obj: Any, device: torch.device | None = None) -> list[Any]:
    payload = _dump(obj)
    sizes = communicator.gather(torch.tensor([len(payload)], device="cpu")).flatten().tolist()
    rows = communicator.gather(torch.cat([payload, payload.new_zeros(max(sizes) - len(payload))]))
    return [_load(row[:size], rank, device) for rank, (row, size) in enumerate(zip(rows, sizes, strict=True))]


def broadcast(communicator: Communicator, obj: Any, src: int, device: torch.device | None = None) -> Any:
    payload = _dump(obj if communicator.rank == src else None)
    size = int(communicator.broadcast(torch.tensor([len(payload)], device="cpu"), src))
    return _load(
        communicator.broadcast(payload if communicator.rank == src else payload.new_empty(size), src), src, device
    )


def barrier(communicator: Communicator) -> None:
    communicator.reduce(torch.zeros(1, device="cpu"), "sum")


def first_failure(communicator: Communicator, failure: str | None) -> tuple[int, str] | None:
    """A barrier that also tells every rank of the lowest one that failed, and how."""
    own = torch.tensor([communicator.size if failure is None else communicator.rank], device="cpu")
    rank = int(communicator.reduce(own, "min"))
    return (rank, broadcast(communicator, failure, rank)) if rank < communicator.size else None


def _dump(obj: Any) -> torch.Tensor:
    """If pickling fails, the error is sent in place of the object, so that no rank is left waiting."""
    content = io.BytesIO()
    try:
        _Pickler(content, pickle.HIGHEST_PROTOCOL).dump((obj, None))
    except Exception as error:
        content = io.BytesIO(pickle.dumps((None, describe(error))))
    return torch.frombuffer(bytearray(content.getbuffer()), dtype=torch.uint8)


def _load(payload: torch.Tensor, sender: int, device: torch.device | None) -> Any:
    content = bytearray(len(payload))
    torch.frombuffer(content, dtype=torch.uint8).copy_(payload)
    try:
        obj, failure = _Unpickler(bytes(content), device).load()
    except Exception as error:
        raise CollectiveError(f"The object from rank {sender} cannot be unpickled here: {describe(error)}") from error
    if failure:
        raise CollectiveError(f"The object on rank {sender} cannot be pickled ({failure}). Send plain data instead.")
    return obj

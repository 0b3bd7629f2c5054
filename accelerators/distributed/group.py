"""`Group`: this rank's handle on the job."""

from __future__ import annotations

import atexit
import operator
import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from types import TracebackType
from typing import TYPE_CHECKING, Any, Literal, TypeVar, cast

import torch
import torch.distributed as dist

from accelerators._utils.messages import describe
from accelerators.distributed.collectives import objects
from accelerators.distributed.collectives.all_gather import all_gather, attach_gradients
from accelerators.distributed.collectives.all_reduce import all_reduce
from accelerators.distributed.collectives.broadcast import broadcast
from accelerators.distributed.collectives.flat_tree import Parcel
from accelerators.distributed.exact.reduce import plainly_added
from accelerators.distributed.transport.channels import Links
from accelerators.distributed.transport.communicator import WireError
from accelerators.errors import CollectiveError
from accelerators.protocol import Device, Ranks
from accelerators.protocol import Group as _Group

if TYPE_CHECKING:
    from accelerators._interfaces.driver import Driver

T = TypeVar("T")

_OPS = ("sum", "mean", "min", "max")


class Group(_Group):
    """The ranks of a job, as `Device.init_process_group()` returns them. Leaving its `with` block closes it.

    `data` is a tensor, a Python number or any nest of them. A result has its structure, types, dtypes and devices, is
    detached, and is the same on every backend. Inputs are never changed.
    """

    rank: int
    """The backend's rank, which on XLA may differ from the launcher's in `ranks`."""
    world_size: int
    ranks: Ranks
    """The launcher's view, with every field that the meeting could fill in."""
    backend: str
    device: Device
    process_group: dist.ProcessGroup
    """torch.distributed's default group."""

    def __init__(self, device: Driver, ranks: Ranks, links: Links) -> None:
        self.rank, self.world_size = dist.get_rank(), dist.get_world_size()
        self.ranks, self.backend, self.device = ranks, device.distributed_backend, device
        self.process_group = cast(dist.ProcessGroup, dist.group.WORLD)
        self._stop_backend = device.stop_backend
        self._links = links
        self._torch_device = device.torch_device
        self._plain_dtypes = plainly_added(device.dtypes) if device.device_type != "cpu" or links.owns_gloo else set()
        self._pid = os.getpid()
        self._closed = False
        self._failure: CollectiveError | None = None
        atexit.register(self._close_at_exit)

    def __repr__(self) -> str:
        return f"<Group rank {self.rank} of {self.world_size} on {self.device.name} ({self.backend})>"

    def __enter__(self) -> Group:
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: TracebackType | None) -> None:
        self._close(None if isinstance(error, SystemExit) and not error.code else error)

    def all_reduce(self, data: T, op: Literal["sum", "mean", "min", "max"] = "sum") -> T:
        """Combine every rank's data, exactly for integers.

        The mean of integers is a float (float32 for a tensor), and the sum of bools is an int64 count.
        """
        if op == "sum" and isinstance(data, torch.Tensor) and self._adds_plainly(data) and not _debugging():
            return cast(T, self._plain_sum(data))
        name = op.strip().lower() if isinstance(op, str) else op
        if name not in _OPS:
            raise CollectiveError(f"all_reduce has no op {op!r}. Use one of {', '.join(map(repr, _OPS))}.")
        parcel = Parcel(data)
        with self._collective("all_reduce", f"op={name!r}", parcel):
            return cast(T, all_reduce(self._links, self.device, parcel, name))

    def all_gather(self, data: T, *, uneven: bool = False, grad: bool = False) -> T:
        """Join every rank's data on dimension 0, in rank order. Scalars become 1-d tensors.

        With `uneven`, that dimension may differ between ranks. With `grad`, gradients flow back to each rank's input.
        """
        parcel = Parcel(data, rows_may_differ=uneven)
        with self._collective("all_gather", f"uneven={uneven}", parcel):
            results, shapes = all_gather(self._links, self.device.torch_device, parcel, uneven)
        if grad:
            results |= attach_gradients(parcel, results, shapes, self.rank, self.all_reduce)
        return cast(T, parcel.rebuild(results))

    def broadcast(self, data: T, src: int = 0) -> T:
        """The data of rank `src`. Every rank passes the same keys, shapes and dtypes."""
        src, parcel = self._checked_source(src), Parcel(data)
        with self._collective("broadcast", f"src={src}", parcel):
            return cast(T, broadcast(self._links, self.device.torch_device, parcel, src))

    def broadcast_object(self, obj: T, src: int = 0) -> T:
        """A copy of rank `src`'s picklable object."""
        src = self._checked_source(src)
        with self._collective("broadcast_object", f"src={src}"):
            return cast(T, objects.broadcast(self._links.host_wire, obj, src, self.device.torch_device))

    def all_gather_object(self, obj: T) -> list[T]:
        """A copy of every rank's picklable object, in rank order."""
        with self._collective("all_gather_object"):
            return objects.gather(self._links.host_wire, obj, self.device.torch_device)

    def barrier(self) -> None:
        """Wait until every rank has called this. It waits for hosts; `Device.synchronize()` waits for the device."""
        with self._collective("barrier"):
            objects.barrier(self._links.host_wire)

    @contextmanager
    def main_first(self, *, local: bool = False) -> Iterator[None]:
        """Run the block on rank 0, or with `local` on each host's first rank, and only then on the others.

        If it raises on any rank, it raises on all.
        """
        is_main = (self.ranks.local_rank if local else self.rank) == 0
        if not is_main:
            self._await_block()
        try:
            yield
        except BaseException as error:
            if self._failure is None and self._is_live():
                self._first_failure(describe(error))
            raise
        if is_main:
            self._await_block()
        self._await_block()

    split = mesh = stop_signal = None

    def close(self) -> None:
        """Destroy the default group, unless someone else started it. Closing twice does nothing."""
        self._close(None)

    def _adds_plainly(self, tensor: torch.Tensor) -> bool:
        dense = type(tensor) is torch.Tensor and tensor.layout is torch.strided and not tensor.is_nested
        return dense and tensor.dtype in self._plain_dtypes and tensor.device == self._torch_device

    def _plain_sum(self, tensor: torch.Tensor) -> torch.Tensor:
        """The commonest collective, without the packing that it does not need."""
        self._require_usable("all_reduce")
        flat = tensor.detach().flatten().clone(memory_format=torch.contiguous_format)
        try:
            self._links.device_wire.reduce(flat, "sum")
        except WireError as error:
            raise self._failed("all_reduce", error) from error.__cause__
        return flat if tensor.dim() == 1 else flat.view(tensor.shape)

    def _await_block(self) -> None:
        if failed := self._first_failure(None):
            raise CollectiveError(f"Rank {failed[0]} failed inside main_first(): {failed[1]}")

    def _first_failure(self, failure: str | None) -> tuple[int, str] | None:
        with self._collective("Waiting for the other ranks"):
            return objects.first_failure(self._links.host_wire, failure)

    def _checked_source(self, src: Any) -> int:
        if not hasattr(src, "__index__") or not 0 <= src < self.world_size:
            raise CollectiveError(f"The source rank src={src!r} is not in this group. Use 0 to {self.world_size - 1}.")
        return operator.index(src)

    @contextmanager
    def _collective(self, name: str, options: str = "", parcel: Parcel | None = None) -> Iterator[None]:
        self._require_usable(name)
        try:
            with ExitStack() as stack:
                if torch.is_inference_mode_enabled():
                    # In torch 2.5, gloo's threads cannot write to a buffer that was made in this mode.
                    stack.enter_context(torch.inference_mode(False))
                stack.enter_context(torch.no_grad())
                for kind in {"cpu", self.device.device_type}:
                    # Autocast would change, or refuse, the dtypes that packing joins.
                    if torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind):
                        stack.enter_context(torch.autocast(kind, enabled=False))
                if _debugging():
                    (parcel or Parcel(None)).compare(self._links.host_wire, f"{name}({options})")
                yield
        except WireError as error:
            raise self._failed(name, error) from error.__cause__

    def _require_usable(self, name: str) -> None:
        if not self._is_live():
            state = "closed" if os.getpid() == self._pid else "its parent process's"
            raise CollectiveError(f"{name} was called on a group that is {state}. Call init_process_group() again.")
        if self._failure:
            raise CollectiveError(f"{name} was called on a group that has failed. {self._failure}")

    def _failed(self, name: str, error: WireError) -> CollectiveError:
        self._failure = self._links.explain(name, error)
        return self._failure

    def _is_live(self) -> bool:
        return not self._closed and os.getpid() == self._pid and dist.group.WORLD is self.process_group

    def _close(self, error: BaseException | None) -> None:
        was_live, self._closed = self._is_live(), True
        atexit.unregister(self._close_at_exit)
        if was_live:
            if error is not None and self._failure is None:
                self._links.abandon(f"left the group with {describe(error)}")
            if not self._links.adopted:
                self._stop_backend(failed=error is not None or self._failure is not None)
            self._links.release()

    def _close_at_exit(self) -> None:
        self._close(None if hasattr(sys, "ps1") else getattr(sys, "last_value", None))


def _debugging() -> bool:
    return os.environ.get("ACCELERATORS_DEBUG", "").strip().lower() not in ("", "0", "false", "no", "off")

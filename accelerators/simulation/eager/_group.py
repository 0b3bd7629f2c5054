"""`StrictProcessGroup`: a vendor's collective library, with its limits, carried over gloo."""

# torch declares each collective with convenience overloads, but calls a backend in one form only.
# mypy: disable-error-code="override,assignment"

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Sequence
from datetime import timedelta
from typing import TYPE_CHECKING, Any, ClassVar

import torch
import torch.distributed as dist

from accelerators.simulation.eager import _internals
from accelerators.simulation.eager._transport import GlooTransport

if TYPE_CHECKING:
    from torch._C._distributed_c10d import Store

Tensors = Sequence[torch.Tensor]

_COMBINE: dict[str, Callable[[torch.Tensor, torch.Tensor], torch.Tensor]] = {
    "SUM": torch.add,
    "AVG": torch.add,
    "PRODUCT": torch.mul,
    "MIN": torch.minimum,
    "MAX": torch.maximum,
    "BAND": torch.bitwise_and,
    "BOR": torch.bitwise_or,
    "BXOR": torch.bitwise_xor,
}


class StrictProcessGroup(dist.ProcessGroup):
    """A torch.distributed backend for an `EagerDevice`. A subclass states its limits, and calls `register`.

    It takes only tensors on the device. Collectives finish before they return, and reduce in rank order.
    """

    backend_name: ClassVar[str]
    device_type: ClassVar[str]
    reduce_ops: ClassVar[Collection[str]] = ("SUM", "MIN", "MAX")
    """The members of `ReduceOp` that it takes."""
    through_float32: ClassVar[Collection[torch.dtype]] = ()
    """Dtypes that are cast to float32, reduced, and cast back."""
    irreducible: ClassVar[Collection[torch.dtype]] = ()
    """Dtypes for which a reduction raises."""
    broadcast_as_sum: ClassVar[bool] = False
    """Whether `broadcast` sums the source with zeros, and so has a sum's limits and loses -0.0."""
    missing: ClassVar[Collection[str]] = ()
    """Collectives that raise, by their names in torch.distributed: `"reduce"`, `"all_gather_into_tensor"`."""

    def __init__(self, store: Store, rank: int, size: int, timeout: timedelta) -> None:
        super().__init__(rank, size)  # type: ignore[call-arg]
        self._transport = GlooTransport(store, rank, size, timeout)
        self._name = self._description = ""

    @classmethod
    def register(cls, *aliases: str) -> None:
        """Make `init_process_group` know `backend_name`, and any other names for it."""
        for name in (cls.backend_name, *aliases):
            dist.Backend.register_backend(name, cls, devices=[cls.device_type])

    def check(self, collective: str, tensors: Tensors) -> None:
        """Called before each collective, named as in `missing`. Extend it to refuse more."""
        if collective in self.missing:
            raise RuntimeError(f"Backend {self.backend_name} does not support {collective}")
        for tensor in tensors:
            if tensor.device.type != self.device_type:
                raise RuntimeError(f"No backend type associated with device type {tensor.device.type}")

    # What follows is torch's interface, under torch's names.

    def getBackendName(self) -> str:
        return self.backend_name

    # torch keeps these in a group's C++ backend, which this group lacks. DTensor finds its groups by name.

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description

    group_name = property(getGroupName)
    group_desc = property(getGroupDesc)
    _set_group_name = setGroupName
    _set_group_desc = setGroupDesc

    @property
    def _device_types(self) -> list[torch.device]:
        """Tells torch's object collectives where to put their bytes."""
        return [torch.device(self.device_type)]

    def allreduce(self, tensors: Any, opts: Any = None) -> Any:
        self.check("all_reduce", tensors)
        return _fill(tensors, [self._reduce(tensor, _op_name(opts)) for tensor in tensors])

    def reduce(self, tensors: Any, opts: Any) -> Any:
        self.check("reduce", tensors)
        results = [self._reduce(tensor, _op_name(opts)) for tensor in tensors]
        return _fill(tensors, results) if self.rank() == opts.rootRank else _fill([], [])

    def broadcast(self, tensors: Any, opts: Any) -> Any:
        self.check("broadcast", tensors)
        (tensor,) = tensors
        if self.broadcast_as_sum:
            result = self._reduce(tensor if self.rank() == opts.rootRank else torch.zeros_like(tensor), "SUM")
        else:
            result = self._transport.gather(tensor)[opts.rootRank]
        return _fill(tensors, [result])

    def allgather(self, outputs: Any, inputs: Any, opts: Any = None) -> Any:
        self.check("all_gather", [*outputs[0], *inputs])
        return _fill(outputs[0], self._transport.gather(inputs[0], [output.numel() for output in outputs[0]]))

    def all_gather_single(self, output: torch.Tensor, tensor: torch.Tensor, opts: Any = None) -> Any:
        self.check("all_gather_into_tensor", [output, tensor])
        return _fill([output], [torch.cat(self._transport.gather(tensor))])

    def gather(self, outputs: Any, inputs: Any, opts: Any) -> Any:
        self.check("gather", [*(outputs[0] if outputs else ()), *inputs])
        parts = self._transport.gather(inputs[0])
        return _fill(outputs[0], parts) if self.rank() == opts.rootRank else _fill([], [])

    def scatter(self, outputs: Any, inputs: Any, opts: Any) -> Any:
        self.check("scatter", [*outputs, *(inputs[0] if inputs else ())])
        parts = inputs[0] if self.rank() == opts.rootRank else outputs * self.size()
        return _fill(outputs, [self._transport.exchange(parts)[opts.rootRank]])

    def reduce_scatter(self, outputs: Any, inputs: Any, opts: Any = None) -> Any:
        self.check("reduce_scatter", [*outputs, *inputs[0]])
        return _fill(outputs, [[self._reduce(part, _op_name(opts)) for part in inputs[0]][self.rank()]])

    def reduce_scatter_single(self, output: torch.Tensor, tensor: torch.Tensor, opts: Any = None) -> Any:
        self.check("reduce_scatter_tensor", [output, tensor])
        return _fill([output], [self._reduce(tensor, _op_name(opts)).view(self.size(), -1)[self.rank()]])

    def alltoall(self, outputs: Any, inputs: Any, opts: Any = None) -> Any:
        self.check("all_to_all", [*outputs, *inputs])
        return _fill(outputs, self._transport.exchange(inputs))

    def all_to_all_single(self, output: Any, tensor: Any, output_sizes: Any, input_sizes: Any, opts: Any = None) -> Any:
        self.check("all_to_all_single", [output, tensor])
        parts = tensor.split(input_sizes) if input_sizes else tensor.tensor_split(self.size())
        return _fill([output], [torch.cat(self._transport.exchange(parts))])

    def send(self, tensors: Any, peer: int, tag: int) -> Any:
        self.check("send", tensors)
        return self._transport.send(tensors[0], peer, tag)

    def recv(self, tensors: Any, peer: int, tag: int) -> Any:
        self.check("recv", tensors)
        return _fill(tensors, [self._transport.receive(tensors[0], peer, tag)])

    def barrier(self, opts: Any = None) -> Any:
        self.check("barrier", [])
        self._transport.barrier()
        return _fill([], [])

    # torch's functional collectives, and so DTensor, call these forms even for one tensor.

    def allreduce_coalesced(self, tensors: Any, opts: Any = None) -> Any:
        return self.allreduce(tensors, opts)

    def all_gather_single_coalesced(self, outputs: Any, inputs: Any, opts: Any = None) -> Any:
        for output, tensor in zip(outputs, inputs, strict=True):
            self.all_gather_single(output, tensor, opts)
        return _internals.finished_work(list(outputs))

    def reduce_scatter_single_coalesced(self, outputs: Any, inputs: Any, opts: Any = None) -> Any:
        for output, tensor in zip(outputs, inputs, strict=True):
            self.reduce_scatter_single(output, tensor, opts)
        return _internals.finished_work(list(outputs))

    # Their names in earlier versions of torch.
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced
    _allgather_base = all_gather_single
    _reduce_scatter_base = reduce_scatter_single
    alltoall_base = all_to_all_single

    def _reduce(self, tensor: torch.Tensor, op: str) -> torch.Tensor:
        if op not in self.reduce_ops or op not in _COMBINE:
            raise RuntimeError(f"Unsupported ReduceOp for {self.backend_name}: {op}")
        if tensor.dtype in self.irreducible:
            raise RuntimeError(f"{self.backend_name} cannot reduce {tensor.dtype}")
        parts = self._transport.gather(tensor)
        if tensor.dtype in self.through_float32:
            parts = [part.float() for part in parts]
        result = functools.reduce(_COMBINE[op], parts)
        return (result / self.size() if op == "AVG" else result).to(tensor.dtype)


def _op_name(options: Any) -> str:
    """Callers pass a collective's options, a `ReduceOp`, one of its members, or nothing."""
    op = getattr(options, "reduceOp", options)
    return "SUM" if op is None else str(getattr(op, "op", op).name)


def _fill(targets: Tensors, results: Tensors) -> Any:
    for target, result in zip(targets, results, strict=True):
        # Through `.data`, because a backend's writes are no part of the autograd graph.
        target.data.copy_(result.view(target.shape))
    return _internals.finished_work(list(targets))

"""Keeping the copies of a module equal, whichever way it is called. Both `data_parallel` wrappers build on this.

A backward pass is noticed at the wrapper's outputs or, after a call of a submodule or a method, at the parameters.
"""

from __future__ import annotations

import functools
import hashlib
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from accelerators._compat.ddp import queue_callback, will_run
from accelerators._runtime.gradients import not_vouched_for, note_equal, note_local
from accelerators._runtime.state import current_device
from accelerators._utils.parameters import parameters_of, thawed
from accelerators.distributed.ddp.replicas import (
    ReplicaError,
    ReplicatedState,
    differentiable_outputs,
    layout_digest,
    require_same_layout,
)
from accelerators.distributed.layout.copies import Copies, JobRanks
from accelerators.distributed.layout.steps import check_direct_steps

_USUAL_REMEDY = (
    "Run the last forward and backward pass of a step outside no_sync(), and average a gradient that you assign with "
    "group.all_reduce(gradient, 'mean'). For local SGD, call optimizer.step() inside no_sync()."
)
_AFTER_ADDING = "They are new in the module. Call the wrapper in place of its module, or call data_parallel() again."


class Averaging(Copies, ABC):
    """What has happened to one wrapper's gradients and buffers. Not on the module, where setting attributes is slow."""

    def __init__(self, wrapper: Any, ranks: JobRanks, *, sends_buffers: bool, init_sync: bool) -> None:
        super().__init__(wrapper.module, ranks)
        self.wrapper: Any = weakref.proxy(wrapper)
        self.sends_buffers, self.init_sync = sends_buffers, init_sync
        self.state = ReplicatedState(self.module)
        # A wrapper that was pickled by 0.2 lacks this.
        self.leaves_some_out = vars(wrapper).get("_leaves_some_out", self.state.has_own_parameters())
        self.averagings = 0
        self.forward_passes = 0
        """Those outside `no_sync()` since the last averaging."""
        self.unreached_outputs = 0
        self.local: set[int] = set()
        """The parameters whose gradients this rank has added to since the last averaging."""
        self._latest: tuple[list[weakref.ref[Tensor]], bool] | None = None
        self.running: weakref.ref[Callable[[], None]] | None = None
        """The callback that will end the running backward pass. Autograd drops it if the pass raises."""
        self.is_whole = False
        """Whether DDP's reducer will average every gradient of that pass, so that none needs tracking."""
        self._buffers_before: list[tuple[int, int]] = []
        self._buffers_differ = False
        self._watch(self.state.parameters.values())
        check_direct_steps()

    # What a stack supplies. Every rank calls each of them.

    @abstractmethod
    def add_up(self, small_numbers: list[Any]) -> list[Any]:
        """The sum over the ranks of a list, or of a list of lists."""

    @abstractmethod
    def average(self, gradients: list[Tensor]) -> None: ...

    @abstractmethod
    def copy_from_first_rank(self, tensors: Sequence[Tensor]) -> None: ...

    @abstractmethod
    def begin_backward(self, averages: bool, through_wrapper: bool) -> bool:
        """Called in a backward pass, before DDP's reducer sees a gradient. Returns `is_whole`."""

    @abstractmethod
    def end_backward(self, was_whole: bool) -> bool:
        """Average the gradients, or return False to wait for another backward pass."""

    def torch_sends_buffers(self) -> bool:
        """Whether DDP's own forward pass sends the buffers, so that we need not."""
        return False

    # The forward pass.

    def before_forward(self) -> None:
        if self._buffers_differ and not self.module.training:
            self._send_buffers()
        if self._has_buffers():
            self._buffers_before = self.state.buffer_versions()

    def after_forward(self, wrapper: Any, output: Any) -> bool:
        """Returns whether the output shows a tensor through which a backward pass will be noticed."""
        if self._buffers_before and self._buffers_before != self.state.buffer_versions():
            self._buffers_differ = True
            if not torch.is_grad_enabled():  # No backward pass will send them.
                self._send_buffers()
        if not torch.is_grad_enabled():
            return False
        # As in DDP, it is the forward pass that decides whether gradients are averaged.
        outputs, averages = differentiable_outputs(output), wrapper.require_backward_grad_sync
        hook = functools.partial(self._reach_output, wrapper, averages)  # The graph keeps the wrapper alive.
        for tensor in outputs:
            tensor.grad_fn.register_prehook(hook)  # type: ignore[union-attr]
        self._latest = list(map(weakref.ref, outputs)), averages
        if averages:
            self.forward_passes += 1
            self.unreached_outputs += len(outputs) or 1
        return bool(outputs)

    def adopt_new_parameters(self) -> list[Parameter]:
        if added := self.state.find_new_parameters():
            self._take_in(added)
        return added

    def _take_in(self, added: list[Parameter]) -> None:
        self.require_same_layout(self.state.parameters.values())
        if self.init_sync:
            self.copy_from_first_rank(added)
        self._watch(added)
        self.local.update(id(each) for each in added if each.grad is not None)

    def require_same_layout(self, tensors: Iterable[Tensor]) -> None:
        require_same_layout(self._gather(layout_digest(tensors)))

    # The backward pass.

    def _watch(self, parameters: Iterable[Parameter]) -> None:
        hook = functools.partial(_note_gradient, weakref.ref(self))
        for parameter in parameters:
            if parameter.is_floating_point() or parameter.is_complex():
                with thawed(parameter):
                    handle = parameter.register_post_accumulate_grad_hook(hook)
                weakref.finalize(self, handle.remove)

    def _reach_output(self, wrapper: Any, averages: bool, gradients: object) -> None:
        if torch.autograd._is_checkpoint_valid():  # Not in autograd.grad(), which leaves the parameters alone.
            self.unreached_outputs -= averages
            if self.running is None:
                self._begin(averages or self.forward_passes > 0, through_wrapper=True)

    def begin_at_parameter(self) -> None:
        """Notice a backward pass that no output has shown."""
        if self._latest and _leads_through(self._latest[0]):
            self._begin(self._latest[1] or self.forward_passes > 0, through_wrapper=True)
        else:
            self._begin(self.wrapper.require_backward_grad_sync, through_wrapper=False)

    def _begin(self, averages: bool, *, through_wrapper: bool) -> None:
        def end() -> None:
            was_whole, self.is_whole, self.running = self.is_whole, False, None
            if averages and self.end_backward(was_whole):
                self.start_over()
                self.averagings += 1
                self._send_buffers()

        def end_early() -> None:
            """Take our notes while the all-reduce runs, unless the reducer has yet to make one of the gradients."""
            if any(each.grad is None and each.requires_grad for each in self.state.parameters.values()):
                queue_callback(end)
            else:
                end()

        self.is_whole = self.begin_backward(averages, through_wrapper)
        self.running = weakref.ref(end, self._note_failure)
        if self.is_whole and not self._has_buffers():
            queue_callback(end_early)
        else:
            queue_callback(lambda: queue_callback(end))  # After the callback with which DDP's reducer finishes.

    def _note_failure(self, _: object) -> None:
        for parameter in self.state.parameters.values() if self.is_whole else ():
            if parameter.grad is not None:
                self.local.add(id(parameter))
                note_local(parameter.grad)
        self.is_whole, self.running = False, None

    def start_over(self) -> None:
        self.forward_passes = self.unreached_outputs = 0
        self._latest = None

    def may_be_partial(self) -> bool:
        """Whether another backward pass may bring the gradients that the running one leaves out."""
        keeps_graph = torch._C._autograd._get_current_graph_task_keep_graph()
        return keeps_graph or self.forward_passes != 1 or not torch.autograd._is_checkpoint_valid()

    def average_local(self) -> dict[str, int]:
        """Average what any rank has added to a gradient. Returns for each parameter how many ranks had."""
        named = self.state.parameters
        flags = [id(each) in self.local and each.grad is not None for each in named.values()]
        users = dict(zip(named, self.add_up(flags), strict=True))
        self.average_these([named[name] for name, count in users.items() if count])
        return users

    @torch.no_grad()
    def average_these(self, parameters: list[Parameter]) -> None:
        gradients = []
        for parameter in parameters:
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
            gradients.append(parameter.grad)
        if gradients:
            self.average(gradients)
        self.note_averaged(parameters)

    def note_averaged(self, parameters: Iterable[Parameter]) -> None:
        self.local.clear()
        note_equal(parameters)

    def _has_buffers(self) -> bool:
        return self.sends_buffers and any(self.state.buffer_dicts)

    def _send_buffers(self) -> None:
        self._buffers_differ = False
        if self._has_buffers() and (buffers := self.state.buffers()) and not self.torch_sends_buffers():
            self.copy_from_first_rank(buffers)

    # What `Copies` promises.

    def tensors(self) -> Iterable[Tensor]:
        return [*self.state.parameters.values(), *(self.state.buffers() if self.sends_buffers else ())]

    def unsent_buffers(self) -> Iterable[Tensor]:
        return () if self.sends_buffers else self.state.buffers()

    def settle(self) -> None:
        self.adopt_new_parameters()
        self.average_local()
        if self.sends_buffers:
            self.copy_from_first_rank(self.state.buffers())
            self._buffers_differ = False

    def keeps_gradients_local(self) -> bool:
        with suppress(ReferenceError):  # The wrapper has gone, and this object has yet to be collected.
            return not self.wrapper.require_backward_grad_sync
        return True

    def check_step(self, optimizer: torch.optim.Optimizer) -> None:
        self._latest = None
        parameters = parameters_of(optimizer)
        # No hook has seen a backward pass that reached only new parameters, past the wrapper.
        is_unseen = self.state.has_gained_any_of(parameters) and self.adopt_new_parameters()
        stepped = [each for each in parameters if id(each) in self.state.names]
        if doubtful := not_vouched_for(stepped, self.local):
            self._require_equal(stepped, doubtful, _AFTER_ADDING if is_unseen else _USUAL_REMEDY)

    def _require_equal(self, stepped: list[Tensor], doubtful: list[Tensor], remedy: str) -> None:
        from accelerators.distributed.layout.pieces import digest

        if device := current_device():
            device.mark_step()  # On a lazy device, each gradient that is read would compile a graph.
        checksums = [None if each.grad is None else digest(each.grad) for each in stepped]
        if len(set(self._gather(hashlib.blake2b(repr(checksums).encode(), digest_size=8).digest()))) > 1:
            first = self.state.names[id(doubtful[0])]
            raise ReplicaError(
                f"Nobody has averaged the gradients of {len(doubtful)} parameters, first {first!r}, "
                f"and they differ between the ranks, so this step would pull the ranks' weights apart. {remedy}"
            )
        # An optimizer inside this one, as in ZeroRedundancyOptimizer, may hold other parameters on each rank.
        self.local.difference_update(map(id, doubtful))
        note_equal(doubtful)

    def _gather(self, digest: bytes) -> list[bytes]:
        rows = [[0] * len(digest)] * len(self.ranks)
        rows[self.ranks.index(torch.distributed.get_rank())] = list(digest)
        return [bytes(map(int, row)) for row in self.add_up(rows)]


def _note_gradient(owner: weakref.ref[Averaging], parameter: Tensor) -> None:
    if (averaging := owner()) is None or averaging.is_whole or not parameter.requires_grad:
        return
    averaging.local.add(id(parameter))
    if (gradient := parameter.grad) is not None:
        note_local(gradient)
        if gradient.is_sparse:
            # Its values may be a tensor that the backward pass still uses, and DDP's reducer divides them in place.
            parameter.grad = gradient.clone()
    if averaging.running is None:
        averaging.begin_at_parameter()


def _leads_through(outputs: list[weakref.ref[Tensor]]) -> bool:
    """Whether the running backward pass will reach these outputs. An output that hides its tensors is assumed to."""
    nodes = (tensor.grad_fn for each in outputs if (tensor := each()) is not None)
    return not outputs or any(node is not None and will_run(node) for node in nodes)

"""Driving the reducer of torch's DDP, which averages gradients while the backward pass still runs.

The reducer is built for the parameters that train at that time, and takes one backward pass that reaches all of them
after each forward pass. So it is built again when those parameters change, and prepared for every backward pass. A
pass that it cannot take, such as one through a submodule only, is averaged at its end without it.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, Parameter

from accelerators._compat.ddp import queue_callback, steps_in_backward
from accelerators._utils.parameters import parameters_of
from accelerators.distributed.ddp.averaging import Averaging
from accelerators.distributed.ddp.edits import require_same_gradients, require_same_weights
from accelerators.distributed.ddp.reduced import Reduced, views_of_used
from accelerators.distributed.ddp.replicas import ReplicaError, ReplicatedState, unused_parameters_error
from accelerators.distributed.ddp.sync import ReplicaSync
from accelerators.distributed.layout.copies import ranks_of

_PLACEHOLDER = "_accelerators_placeholder"


class ReducerAveraging(Averaging):
    _has_seen_a_pass: bool
    _knows_the_graph: bool
    """Whether the reducer has averaged a pass. With `static_graph`, it expects that graph from then on."""

    def __init__(self, wrapper: Any, sync: ReplicaSync) -> None:
        self.sync = sync
        # These modes of torch's drive the reducer themselves, and are left to do so.
        self.is_driven = not (
            wrapper.mixed_precision
            or wrapper._delay_all_reduce_params
            or wrapper._use_python_reducer
            or any(map(steps_in_backward, wrapper.parameters()))
        )
        ranks = ranks_of(sync.process_group)
        super().__init__(wrapper, ranks, sends_buffers=wrapper.broadcast_buffers, init_sync=wrapper._init_sync)
        self._reducing = self._by_hand = self._has_failed = self._has_stepped = False
        self._note_reduced()

    def add_up(self, small_numbers: list[Any]) -> list[Any]:
        return self.sync.add_up(small_numbers)

    def average(self, gradients: list[Tensor]) -> None:
        self.sync.average(gradients)

    def copy_from_first_rank(self, tensors: Sequence[Tensor]) -> None:
        self.sync.broadcast(tensors)

    def torch_sends_buffers(self) -> bool:
        """`join()` and a buffer hook expect them in the forward pass."""
        return not self.is_driven or self.wrapper._join_config.enable or "buffer_hook" in vars(self.wrapper)

    def before_forward(self) -> None:
        if torch.is_grad_enabled():
            if self.forward_passes or self._reducing:
                self._require_finished()
            self._by_hand = False
            self.adopt_new_parameters()
            # Any other change waits for the backward pass: a frozen parameter may be thawed again until then.
            if self._reduced.lacks_one_that_trains():
                self._follow_parameters()
        super().before_forward()

    def after_forward(self, wrapper: Any, output: Any) -> bool:
        if not self.is_driven:
            return False
        if wrapper.static_graph:  # torch would take any pass through the outputs for the first, even autograd.grad().
            wrapper._static_graph_delay_allreduce_enqueued = True
        shows_tensors = super().after_forward(wrapper, output)
        is_hidden = not shows_tensors and self.forward_passes and torch.is_grad_enabled()
        if is_hidden and self._parameters_changed():
            self._follow_parameters()
        return shows_tensors

    def _take_in(self, added: list[Parameter]) -> None:
        super()._take_in(added)
        self._reduced.left_out += added

    def _watch(self, parameters: Iterable[Parameter]) -> None:
        if self.is_driven:
            super()._watch(parameters)

    def begin_backward(self, averages: bool, through_wrapper: bool) -> bool:
        ddp = self.wrapper
        had_seen_a_pass = self._has_seen_a_pass
        self._has_seen_a_pass = True
        if self._reducing and through_wrapper:
            return False
        may_reduce = averages and through_wrapper and not self._by_hand
        # With these options, the reducer decides for itself which gradients it waits for.
        is_plain = not (ddp.static_graph or ddp.find_unused_parameters)
        is_whole = may_reduce and is_plain and self._reduced.all_get_dense_gradients()
        if not (is_whole or (may_reduce and not self._is_partial())):
            if self.forward_passes or self._reducing:
                ddp.reducer._reset_state()  # It would take the first gradient for the start of a whole pass.
            self.forward_passes, self._reducing, self._by_hand = 0, False, self._by_hand or averages
            return False
        self._reducing = True
        if is_whole and self.forward_passes:
            return True  # The forward pass has prepared the reducer.
        if changed := not is_whole and self._parameters_changed():
            self._follow_parameters()
        elif changed := ddp.static_graph and had_seen_a_pass and not self._knows_the_graph:
            self._build_reducer()  # It learns a static graph from the first pass that it sees, even under no_sync().
        if changed:
            self._has_seen_a_pass = True
            ddp.reducer.prepare_for_forward()
        # The reducer has looked for unused parameters only behind the last forward pass's outputs.
        if changed or self.forward_passes == 0 or self._finds_unused():
            ddp.reducer._rebuild_buckets()
            ddp.reducer.prepare_for_backward(views_of_used(self._reduced.parameters) if self._finds_unused() else [])
        if ddp.static_graph and not self._knows_the_graph:
            queue_callback(ddp.reducer._delay_all_reduce)
        return is_whole

    def end_backward(self, was_whole: bool) -> bool:
        if self._by_hand:
            self.adopt_new_parameters()
            self.average_local()
            return True
        # DDP lets another backward pass, from an output that this one did not reach, bring the missing gradients.
        if not (was_whole or self._require_finished(may_go_on=self.unreached_outputs > 0)):
            return False
        self._reducing, self._knows_the_graph = False, True
        self.note_averaged(self._reduced.parameters)
        return True

    def _note_failure(self, _: object) -> None:
        super()._note_failure(_)
        self._has_failed = self._reducing

    def average_local(self) -> dict[str, int]:
        if self._finds_unused() and not self._reducing and not self.forward_passes:
            self.wrapper.reducer._reset_state()  # It would count these parameters as used in its next pass.
        return super().average_local()

    def check_step(self, optimizer: torch.optim.Optimizer) -> None:
        if self._reducing and self.running is not None:
            raise ReplicaError(
                "An optimizer steps inside the backward pass, but the gradients are averaged only at its end. "
                "Step after backward() has returned."
            )
        if self._reducing:
            self._require_finished()
        if self.is_driven:
            super().check_step(optimizer)
            if not self._has_stepped:
                self._check_first_step(optimizer)

    def _check_first_step(self, optimizer: torch.optim.Optimizer) -> None:
        stepped = set(map(id, parameters_of(optimizer)))
        if stepped.isdisjoint(self.state.names):
            return
        # A communication hook may leave the gradients different on purpose, and a rank that has joined takes no step.
        if not (self.wrapper._comm_hooks or self.wrapper._join_config.enable):
            named = self.state.parameters.items()
            if self.init_sync and not self.has_stepped_apart:
                require_same_weights(self.state.parameters, self.sync)
            gradients = {name: each.grad if id(each) in stepped else None for name, each in named}
            require_same_gradients(gradients, self.sync)
        self._has_stepped = True

    def _require_finished(self, *, may_go_on: bool = False) -> bool:
        has_failed, self._has_failed = self._has_failed, False
        try:
            self.wrapper.reducer._check_reducer_finalized()
        except RuntimeError as error:
            if may_go_on:
                return False
            waited_for = set(map(id, self._reduced.parameters)) - self.local
            unused = [name for name, each in self.state.parameters.items() if id(each) in waited_for]
            self._build_reducer()  # So that a program can freeze them and go on.
            self.start_over()
            self._reducing = False
            if has_failed:
                raise ReplicaError(
                    "The last backward pass raised while its gradients were being averaged, so the ranks may be out of "
                    "step. To skip a batch, decide before backward(), and on all ranks alike."
                ) from error
            raise unused_parameters_error(unused, self.sync.process_group.rank()) from error
        if has_failed:
            self._reducing = False
        return True

    def _finds_unused(self) -> bool:
        return bool(self.wrapper.find_unused_parameters and not self.wrapper.static_graph)

    def _is_partial(self) -> bool:
        """Whether the running pass reaches only some parameters, and the reducer cannot take that."""
        ddp = self.wrapper
        if ddp.find_unused_parameters or ddp.static_graph or ddp._join_config.enable or not self.may_be_partial():
            return False
        trainable = [each for each in self.state.parameters.values() if each.requires_grad]
        return len(views_of_used(trainable)) < len(trainable)

    def _note_reduced(self) -> None:
        self._reduced = Reduced(self.module, self.state.parameters.values())
        self._has_seen_a_pass = self._knows_the_graph = False

    def _parameters_changed(self) -> bool:
        return self._reduced.differ_from(self.state.parameters.values(), may_be_unused=self._finds_unused())

    def _follow_parameters(self) -> None:
        parameters = self.state.parameters
        if not self.is_driven:
            known = set(map(id, self._reduced.parameters))  # By id alone, since mixed_precision casts them itself.
            if new := [name for name, each in parameters.items() if each.requires_grad and id(each) not in known]:
                raise ReplicaError(
                    f"The parameter {new[0]!r} began to train after data_parallel(), and DDP cannot take it in with "
                    "mixed_precision, a delayed all-reduce, its Python reducer or an optimizer in the backward pass. "
                    "Call data_parallel() again."
                )
            return
        self.require_same_layout(parameters.values())
        self.average_local()  # The new reducer does not know what was accumulated under no_sync().
        self._build_reducer()

    def _build_reducer(self) -> None:
        ddp = self.wrapper
        ddp._remove_autograd_hooks()
        with some_trainable_parameter(self.module, self.sync.device.torch_device):
            parameters, sparse = ddp._build_params_for_reducer()
            names = ddp._build_debug_param_to_name_mapping(parameters)
        ddp._ddp_init_helper(parameters, sparse, names, ddp.static_graph)
        self._note_reduced()
        ddp._has_rebuilt_buckets = False
        hooks, ddp._comm_hooks = ddp._comm_hooks, []
        for hook, state in hooks:
            ddp.register_comm_hook(state, hook)
        if ddp.static_graph:
            ddp.reducer._set_static_graph()
            ddp._static_graph_delay_allreduce_enqueued = self.is_driven


@contextmanager
def some_trainable_parameter(module: Module, device: torch.device) -> Iterator[None]:
    """DDP refuses a module that is wholly frozen, although it may be thawed later."""
    if any(each.requires_grad for each in ReplicatedState(module).parameters.values()):
        yield
        return
    module._parameters[_PLACEHOLDER] = Parameter(torch.zeros(1, dtype=torch.float32, device=device))
    try:
        yield
    finally:
        del module._parameters[_PLACEHOLDER]

"""Driving the reducer of torch's DDP, which averages gradients while the backward pass still runs.

The reducer is built for the parameters that train at that time, and takes one backward pass that reaches all of them
after each forward pass. So it is built again when those parameters change, and prepared for every backward pass. A
pass that it cannot take, such as one through a submodule only, is averaged at its end without it.
"""

from __future__ import annotations

import operator
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge
from torch.nn import Module, Parameter

from accelerators._compat.ddp import queue_callback, steps_in_backward, will_run
from accelerators.distributed.ddp.averaging import Averaging
from accelerators.distributed.ddp.replicas import ReplicaError, ReplicatedState, unused_parameters_error
from accelerators.distributed.ddp.sync import ReplicaSync
from accelerators.distributed.layout.copies import ranks_of

_Key = tuple[int, torch.dtype, torch.device, tuple[int, ...]]

_PLACEHOLDER = "_accelerators_placeholder"
_trains = operator.attrgetter("requires_grad")


def _key(parameter: Parameter) -> _Key:
    """After a cast, a move or a change of memory format the reducer cannot serve it, so it counts as another one."""
    return id(parameter), parameter.dtype, parameter.device, parameter.stride()


class ReducerAveraging(Averaging):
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
        self._reducing = self._by_hand = False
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
            # Any other change waits for the backward pass: a frozen parameter may be thawed again until then.
            if self.adopt_new_parameters() or any(map(_trains, self._frozen)):
                self._follow_parameters()
        super().before_forward()

    def after_forward(self, wrapper: Any, output: Any) -> bool:
        if not self.is_driven:
            return False
        shows_tensors = super().after_forward(wrapper, output)
        is_hidden = not shows_tensors and self.forward_passes and torch.is_grad_enabled()
        if is_hidden and self._parameters_changed():
            self._follow_parameters()
        return shows_tensors

    def _watch(self, parameters: Iterable[Parameter]) -> None:
        if self.is_driven:
            super()._watch(parameters)

    def begin_backward(self, averages: bool, through_wrapper: bool) -> bool:
        ddp = self.wrapper
        if self._reducing and through_wrapper:
            return False
        may_reduce = averages and through_wrapper and not self._by_hand
        is_whole = may_reduce and self._fits_the_reducer()
        if not (is_whole or (may_reduce and not self._is_partial())):
            if self.forward_passes or self._reducing:
                ddp.reducer._reset_state()  # It would take the first gradient for the start of a whole pass.
            self.forward_passes, self._reducing, self._by_hand = 0, False, self._by_hand or averages
            return False
        self._reducing = True
        if changed := not is_whole and self._parameters_changed():
            self._follow_parameters()
            ddp.reducer.prepare_for_forward()
        # The reducer has looked for unused parameters only behind the last forward pass's outputs.
        if changed or self.forward_passes == 0 or self._finds_unused():
            ddp.reducer._rebuild_buckets()
            ddp.reducer.prepare_for_backward(self._views_of_used_parameters() if self._finds_unused() else [])
        if ddp.static_graph and not ddp._static_graph_delay_allreduce_enqueued:
            ddp._static_graph_delay_allreduce_enqueued = True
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
        self._reducing = False
        self.note_averaged(self._reduced.values())
        return True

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

    def _require_finished(self, *, may_go_on: bool = False) -> bool:
        try:
            self.wrapper.reducer._check_reducer_finalized()
        except RuntimeError as error:
            if may_go_on:
                return False
            parameters = self.state.parameters.items()
            unused = [name for name, each in parameters if _key(each) in self._reduced and id(each) not in self.local]
            self._build_reducer()  # So that a program can freeze them and go on.
            self.start_over()
            self._reducing = False
            raise unused_parameters_error(unused, self.sync.process_group.rank()) from error
        return True

    def _finds_unused(self) -> bool:
        return bool(self.wrapper.find_unused_parameters and not self.wrapper.static_graph)

    def _fits_the_reducer(self) -> bool:
        """Whether the running pass reaches all that trains, as the reducer was built for it. Then it will finish."""
        reduced = self._nodes.values()
        return (
            all(map(will_run, self._nodes))  # A cast or a move gives a parameter another node.
            and all(map(_trains, reduced))
            and not any(map(_trains, self._frozen))
            and list(map(Tensor.stride, reduced)) == self._strides
            and not self.wrapper.static_graph  # Its reducer waits for as many calls as the first pass made.
            and not self._has_sparse  # The hook on each parameter must copy a sparse gradient.
        )

    def _is_partial(self) -> bool:
        """Whether the running pass reaches only some parameters, and the reducer cannot take that."""
        ddp = self.wrapper
        if ddp.find_unused_parameters or ddp.static_graph or ddp._join_config.enable or not self.may_be_partial():
            return False
        return len(self._views_of_used_parameters()) < len(self._trainable())

    def _views_of_used_parameters(self) -> list[Tensor]:
        """Outputs from which the reducer reaches exactly the parameters of the running backward pass."""
        with torch.enable_grad():
            views: list[Any] = [each.view_as(each) for each in self._trainable().values()]
        return [view for view in views if will_run(view.grad_fn.next_functions[0][0])]

    def _trainable(self) -> dict[_Key, Parameter]:
        return {_key(each): each for each in self.state.parameters.values() if each.requires_grad}

    def _lost_its_hooks(self) -> bool:
        """A cast and a cast back leave a parameter as it was, but for the node on which the reducer has its hook."""
        with torch.enable_grad():
            return any(
                each.requires_grad and get_gradient_edge(each).node is not node for node, each in self._nodes.items()
            )

    def _note_reduced(self) -> None:
        self._reduced = self._trainable()
        self._frozen = [each for each in self.state.parameters.values() if not each.requires_grad]
        self._has_sparse = any(getattr(each, "sparse", False) is True for each in self.module.modules())
        self._strides = [each.stride() for each in self._reduced.values()]
        with torch.enable_grad():
            self._nodes = {get_gradient_edge(each).node: each for each in self._reduced.values()}

    def _parameters_changed(self) -> bool:
        trainable, reduced = self._trainable().keys(), self._reduced.keys()
        # Frozen parameters can stay where the reducer copes with unused ones, or gets no gradient at all.
        fit = trainable == reduced or (trainable <= reduced and (self._finds_unused() or not trainable))
        return not fit or self._lost_its_hooks()

    def _follow_parameters(self) -> None:
        parameters = self.state.parameters
        if not self.is_driven:
            known = set(map(id, self._reduced.values()))  # By id alone, since mixed_precision casts them itself.
            if new := [name for name, each in parameters.items() if each.requires_grad and id(each) not in known]:
                raise ReplicaError(
                    f"The parameter {new[0]!r} began to train after data_parallel(), and DDP cannot take it in with "
                    "mixed_precision, a delayed all-reduce, its Python reducer or an optimizer in the backward pass. "
                    "Call data_parallel() again."
                )
            self._frozen = [each for each in parameters.values() if id(each) not in known]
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
            ddp._static_graph_delay_allreduce_enqueued = False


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

"""torch's DistributedDataParallel, with the cases mended in which it lets replicas drift apart."""

# torch does not annotate the methods that this class inherits.
# mypy: disable-error-code="no-untyped-call, untyped-decorator"

from __future__ import annotations

import inspect
from typing import Any, cast

import torch
import torch.distributed as dist
from torch.nn import Module, parallel

from accelerators._interfaces.driver import Driver
from accelerators._runtime.state import current_device, default_group_exists
from accelerators.distributed.ddp.reducer import ReducerAveraging, some_trainable_parameter
from accelerators.distributed.ddp.replicas import ReplicaError, ReplicatedState, restore_as_single_rank
from accelerators.distributed.ddp.save_once import save_once
from accelerators.distributed.ddp.sync import ReplicaSync
from accelerators.distributed.layout.copies import ranks_of
from accelerators.protocol._parallel import ParallelModule

_HAS_INIT_SYNC = "init_sync" in inspect.signature(parallel.DistributedDataParallel).parameters  # From torch 2.6.


class DistributedDataParallel(parallel.DistributedDataParallel, ParallelModule):
    """Takes the options of torch's class."""

    def __init__(self, module: Module, device: Driver, /, **options: Any) -> None:
        mesh = options.get("device_mesh")
        process_group: Any = options.get("process_group") or (mesh.get_group(0) if mesh else dist.group.WORLD)
        sync = ReplicaSync(device, process_group)
        init_sync = options.pop("init_sync", True)
        with_buffers = options.get("forward_sync_buffers") is not None or options.get("broadcast_buffers") is not False

        def initial_state() -> list[torch.Tensor]:
            state = ReplicatedState(module)
            return [*state.parameters.values(), *(state.buffers() if with_buffers else ())]

        if init_sync:
            sync.require_same_layout(initial_state())
        without_own_sync: dict[str, Any] = {"init_sync": False} if _HAS_INIT_SYNC else {"broadcast_buffers": False}
        with some_trainable_parameter(module, device.torch_device):
            super().__init__(module, **options | without_own_sync)
        if not _HAS_INIT_SYNC:
            self.broadcast_buffers = with_buffers
        if init_sync:
            sync.broadcast(initial_state())
            self._leaves_some_out = any(sync.add_up([ReplicatedState(module).has_own_parameters()]))
        self._init_sync = init_sync
        self._start(sync)

    def __getstate__(self) -> dict[str, Any]:
        state: dict[str, Any] = super().__getstate__()
        sync = state.pop("_averaging").sync
        # As in torch, a copy has no communication hook.
        return state | {"_sync": None if self.process_group is dist.group.WORLD else sync, "_comm_hooks": []}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if not default_group_exists() or dist.get_world_size() == 1:
            restore_as_single_rank(self, state)
            return
        sync = state["_sync"]
        if sync is None:
            if (device := current_device()) is None:
                raise ReplicaError("A wrapped model needs its device. Call get_device().activate() before loading it.")
            sync = ReplicaSync(cast(Driver, device), cast(dist.ProcessGroup, dist.group.WORLD))
        with some_trainable_parameter(state["_modules"]["module"], sync.device.torch_device):
            super().__setstate__(state | {"process_group": sync.process_group, "logger": None})
        self._static_graph_delay_allreduce_enqueued = False
        self._start(sync)

    def _start(self, sync: ReplicaSync) -> None:
        self._averaging = ReducerAveraging(self, sync)
        save_once(self._averaging)

    def _is_the_modules(self, name: str) -> bool:
        """torch's constructor sets `device` and `logger`, which a module may have too."""
        return "_averaging" in vars(self) and super()._is_the_modules(name)

    # The rest are points at which torch's class calls itself.

    @torch._disable_dynamo  # The compiler skips DDP's own methods by their file's name.
    def _pre_forward(self, *inputs: Any, **kwargs: Any) -> Any:
        self._averaging.before_forward()
        return super()._pre_forward(*inputs, **kwargs)

    @torch._disable_dynamo
    def _post_forward(self, output: Any) -> Any:
        self._averaging.after_forward(self, output)
        return super()._post_forward(output)

    def _sync_buffers(self) -> None:
        """We send them after the backward pass instead, so that they are equal when something reads them."""
        if self._averaging.torch_sends_buffers():
            super()._sync_buffers()

    def _build_params_for_reducer(self) -> Any:
        self.parameters_to_ignore |= ReplicatedState(self.module).ignored_names()
        return super()._build_params_for_reducer()

    def _distributed_broadcast_coalesced(self, tensors: Any, buffer_size: int, authoritative_rank: int = 0) -> None:
        self._averaging.sync.broadcast(tensors, authoritative_rank)

    def _sync_final_model(self, is_last_joiner: bool) -> None:
        self._authoritative_rank = self._find_common_rank(self._distributed_rank, is_last_joiner)
        self._averaging.sync.broadcast(self._averaging.tensors(), self._authoritative_rank)

    def _update_process_group(self, new_process_group: dist.ProcessGroup) -> None:
        super()._update_process_group(new_process_group)
        self._averaging.sync = ReplicaSync(self._averaging.sync.device, self.process_group)
        self._averaging.ranks = ranks_of(self.process_group)

    def _check_default_group(self) -> None:
        """A deep copy may share any group. `ReplicaSync` refuses to be pickled."""

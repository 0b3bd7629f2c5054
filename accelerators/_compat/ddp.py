"""What `data_parallel` needs of torch's DistributedDataParallel and autograd engine."""

import torch

from accelerators.upstream import Private, require

_DDP = "torch.nn.parallel.distributed:DistributedDataParallel"
_REDUCER = ("_check_reducer_finalized", "_delay_all_reduce", "_rebuild_buckets", "_reset_state", "_set_static_graph")

_TABLE = [
    Private(f"{_DDP}.forward", ("_pre_forward", "_post_forward")),
    Private(f"{_DDP}.__init__", ("_comm_hooks", "_delay_all_reduce_params", "_use_python_reducer")),
    Private(f"{_DDP}.__init__", ("_ddp_params_and_buffers_to_ignore", "_has_rebuilt_buckets", "_ddp_init_helper")),
    Private(f"{_DDP}.__setstate__", ("_build_params_for_reducer", "_build_debug_param_to_name_mapping")),
    Private(f"{_DDP}.__getstate__", ("_check_default_group",)),
    Private(f"{_DDP}._post_forward", ("_static_graph_delay_allreduce_enqueued", "_find_tensors")),
    Private(f"{_DDP}._default_broadcast_coalesced", ("_distributed_broadcast_coalesced",)),
    Private(f"{_DDP}._distributed_broadcast_coalesced", ("_broadcast_coalesced",)),
    Private(f"{_DDP}._sync_final_model", ("_authoritative_rank", "_find_common_rank", "_distributed_rank")),
    Private("torch.nn.parallel.distributed:_DDPJoinHook.post_hook", ("_sync_final_model",)),
    *(Private(f"{_DDP}.{name}") for name in ("_remove_autograd_hooks", "_update_process_group")),
    *(Private(f"torch.distributed:Reducer.{name}") for name in _REDUCER),
    *(Private(f"torch:{name}") for name in ("_disable_dynamo", "_C._will_engine_execute_node")),
    Private("torch:Tensor._version"),
    Private(f"{_DDP}._setup_in_backward_optimizers"),
    *(Private(f"torch.autograd:{name}") for name in ("_is_checkpoint_valid", "Variable._execution_engine")),
    Private("torch:_C._autograd._get_current_graph_task_keep_graph"),
    Private("torch.distributed.distributed_c10d:_get_default_store"),
    Private(f"{_DDP}._pre_forward", ("_join_config", "_sync_buffers")),
    Private("torch.nn:Module.register_buffer", ("_buffers", "_non_persistent_buffers_set")),
    Private("torch.utils._pytree:tree_leaves"),
]
if torch.distributed.is_available():  # Without it, a world of one still gets its wrapper.
    require("torch", _TABLE)

queue_callback = torch.autograd.Variable._execution_engine.queue_callback
"""Calls a function at the end of the running backward pass."""
will_run = torch._C._will_engine_execute_node
"""Whether the running backward pass reaches a node."""


def steps_in_backward(parameter: torch.Tensor) -> bool:
    """Whether an optimizer updates it during the backward pass. `_setup_in_backward_optimizers` asks the same."""
    return hasattr(parameter, "_in_backward_optimizers")


def default_store() -> "torch.distributed.Store":
    return torch.distributed.distributed_c10d._get_default_store()

"""The private members that `XLADevice` needs, beside those of its DDP and FSDP."""

from accelerators.upstream import Private, require

_READING = "_check_tensor_need_materialization _get_graph_hash _get_xla_tensors_text _xla_get_cpu_tensors"
_DISPATCHER = """
    _dispatch_has_kernel_for_dispatch_key _dispatch_keyset_full_after _dispatch_key_parse
    _dispatch_get_registrations_for_dispatch_key
"""

require(
    "torch",
    [
        *(Private(f"torch._C:{name}") for name in _DISPATCHER.split()),
        Private("torch._ops:OpOverload.decompose", uses=("_op_dk",)),
        Private("torch._ops:OpOverload.__init__", uses=("_schema",)),
        Private("torch.random:manual_seed", uses=("_seed_custom_device",), before="2.10"),
        Private("torch.utils.checkpoint:checkpoint", uses=("_checkpoint_without_reentrant_generator",)),
        Private("torch.utils.checkpoint:CheckpointFunction.backward", uses=("run_function",)),
        Private("torch:inference_mode.__exit__", uses=("_inference_mode_context",)),
        *(Private(f"torch:{name}") for name in ("Tensor._view_func_unsafe", "_C._current_graph_task_id")),
        Private("torch.nn:Module.to", uses=("_apply",)),
        Private("torch.utils._pytree:tree_flatten"),
        *(Private(f"torch:ops.aten.{name}") for name in ("_copy_from_and_resize", "_pack_padded_sequence")),
        *(Private(f"torch:ops.aten.{name}") for name in ("_to_copy", "_to_cpu")),
    ],
)
require(
    "torch-xla",
    [
        Private("torch_xla:_XLAC._xla_runtime_is_initialized"),
        Private("torch_xla:_XLAC._xla_get_tensor_view_alias_id"),
        *(Private(f"torch_xla:_XLAC.{name}") for name in _READING.split()),
        Private("torch_xla:_XLAC._replace_xla_tensor"),
        Private("torch_xla:_XLAC._get_xla_tensor_debug_info"),
        Private("torch_xla.distributed.xla_backend:ProcessGroupXla.allreduce", uses=("_mesh",)),
    ],
)

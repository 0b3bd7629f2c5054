"""The private members of torch and transformers that `shard` uses on every stack."""

import functools
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch._subclasses import fake_tensor
from torch.optim import optimizer
from torch.utils import _foreach_utils

from accelerators.upstream import Private, require

require(
    "torch",
    [
        Private("torch:Tensor._base"),
        Private("torch:Tensor._version"),
        Private("torch._ops:OpOverloadPacket"),
        Private("torch._guards:CompileContext.try_get"),
        Private("torch._subclasses.fake_tensor:UnsupportedFakeTensorException"),
        Private("torch._ops:OpOverload.__init__", uses=("_schema",)),
        *(Private(f"torch:Tensor.{name}") for name in ("_backward_hooks", "_post_accumulate_grad_hooks")),
        Private("torch:Tensor._make_wrapper_subclass"),
        Private("torch:_amp_foreach_non_finite_check_and_unscale_"),
        Private("torch._C:DisableTorchFunctionSubclass"),
        Private("torch._C:_disabled_torch_function_impl"),
        Private("torch._C:_current_graph_task_id"),
        Private("torch._C._autograd:_top_saved_tensors_default_hooks", since="2.8"),
        Private("torch._C:_are_functorch_transforms_active"),
        Private("torch._functorch.pyfunctorch:temporarily_clear_interpreter_stack", since="2.8"),
        Private("torch.autograd:Variable._execution_engine.queue_callback"),
        Private("torch.autograd:_unsafe_preserve_version_counter"),
        Private("torch.nn:RNNBase._init_flat_weights", ("_flat_weights", "_flat_weights_names", "_flat_weight_refs")),
        Private("torch.optim.optimizer:_foreach_supported_types"),
        Private("torch.utils._foreach_utils:_foreach_supported_types"),
    ],
)

no_torch_function: Any = torch._C._disabled_torch_function_impl
plain_functions: Any = torch._C.DisableTorchFunctionSubclass
backward_id = torch._C._current_graph_task_id
"""-1 outside a backward pass."""
preserve_version: Any = torch.autograd._unsafe_preserve_version_counter


def call_after_backward(callback: Callable[[], None]) -> None:
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def in_transform() -> bool:
    """Whether one of `torch.func`'s transforms is running."""
    return torch._C._are_functorch_transforms_active()


def outside_transforms() -> AbstractContextManager[object]:
    """What is computed in the block is a constant to `torch.func`, as a parameter is."""
    pyfunctorch: Any = torch._functorch.pyfunctorch
    return pyfunctorch.temporarily_clear_interpreter_stack() if in_transform() else nullcontext()


def saving_is_hooked() -> bool:
    return torch._C._autograd._top_saved_tensors_default_hooks(True) is not None


def stop_compiler(reason: str) -> None:
    """If the caller is `torch.compile`, make it give up the tensor that it looks at, and run that code as it is."""
    if torch._guards.CompileContext.try_get():  # On torch 2.9, `is_compiling()` is false here.
        raise fake_tensor.UnsupportedFakeTensorException(reason)


def allow_foreach(kind: Any) -> None:
    """Optimizers and clipping use their fast kernels only for the tensor types in these lists."""
    optimizer._foreach_supported_types.append(kind)
    _foreach_utils._foreach_supported_types.append(kind)


def forget_flat_weights(layer: Any) -> None:
    """A recurrent layer caches its weights in a list, and makes that again when it finds that they were replaced."""
    layer._flat_weights = [layer._parameters.get(name) for name in layer._flat_weights_names]
    layer._flat_weight_refs = [lambda: None for _ in layer._flat_weights]


def no_split_classes(module: torch.nn.Module) -> Any:
    """The names of the classes that a transformers model wants kept on one device."""
    return _of_transformers(module, "_no_split_modules")


def tied_keys(module: torch.nn.Module) -> Any:
    """The names of the weights that a transformers model ties to others."""
    return _of_transformers(module, "_tied_weights_keys")


def _of_transformers(module: torch.nn.Module, name: str) -> Any:
    if type(module).__module__.startswith("transformers."):
        _check_transformers()
    return getattr(module, name, None) or ()  # Other modules may follow the convention.


@functools.cache
def _check_transformers() -> None:
    members = ("_no_split_modules", "_tied_weights_keys")
    require("transformers", [Private(f"transformers:PreTrainedModel.{name}") for name in members])


def keep_ranks_in_step(module: torch.nn.Module) -> None:
    """Mark a module as torch's FSDP does. transformers then generates until all ranks have finished, and drops the
    same layers on all. torch.compile asks for the second mark wherever it finds the first."""
    if hasattr(type(module), "generate") or hasattr(module, "layerdrop"):
        vars(module).update(_is_fsdp_managed_module=True, _fsdp_use_orig_params=True)


def written_by_custom_operator(func: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[torch.Tensor]:
    """The tensors that `func` declares as written, if it is one of `torch.ops` and not torch's own."""
    if isinstance(func, torch._ops.OpOverloadPacket):
        overloads = [getattr(func, name) for name in func.overloads()]
    else:
        overloads = [func] if isinstance(func, torch._ops.OpOverload) else []
    written = [
        args[at] if at < len(args) else kwargs.get(argument.name)
        for overload in overloads
        if overload.namespace != "aten"
        for at, argument in enumerate(overload._schema.arguments)
        if argument.alias_info and argument.alias_info.is_write
    ]
    return [each for each in torch.utils._pytree.tree_leaves(written) if isinstance(each, torch.Tensor)]

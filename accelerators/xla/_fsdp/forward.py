"""Making a module gather its parameters when it is called, whichever of its submodules the call enters by.

peft's `generate`, for one, never calls the outermost module. On shards, an embedding would give wrong rows silently.
"""

from __future__ import annotations

import functools
from collections import defaultdict
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from accelerators._utils.tree import map_leaves
from accelerators.errors import UnsupportedError
from accelerators.xla._fsdp.wrappers import ParameterGroup, Root, in_backward, is_xla_float


def gather_on_call(model: nn.Module, root: Root, dtype: torch.dtype | None) -> None:
    """Wrap the `forward` of every module that holds parameters. With `dtype`, each block's inputs are cast to it."""
    needs = defaultdict(list)
    for group in root.groups:
        shards = set(group.sharded_params)
        for module in group.block.modules():
            if not shards.isdisjoint(module.parameters()):
                needs[module].append(group)
    for module in model.modules():
        if next(module.parameters(), None) is None or type(module).forward is nn.Module.forward:
            continue
        # A pre-hook, such as weight_norm's, may read the parameters before `forward` starts.
        for name in ("forward", "_call_impl") if module._forward_pre_hooks else ("forward",):
            vars(module)[name] = _Gathering(module, name, root, needs[module], dtype)
        # As torch's FSDP marks its modules. transformers then keeps the ranks generating until all have finished.
        vars(module)["_is_fsdp_managed_module"] = True


class _Gathering:
    def __init__(
        self, module: nn.Module, name: str, root: Root, groups: list[ParameterGroup], dtype: torch.dtype | None
    ) -> None:
        method = getattr(module, name)
        functools.update_wrapper(self, method, updated=())  # transformers reads the signature.
        self._module, self._method, self._root, self._groups, self._dtype = module, method, root, groups, dtype

    def __reduce__(self) -> NoReturn:
        raise UnsupportedError(
            "A sharded module cannot be copied or pickled, because each rank holds only a part of it. "
            "Use device.full_state_dict(model), or copy the module before shard()."
        )

    @torch.compiler.disable  # type: ignore[untyped-decorator]  # torch_xla compiles the whole step anyway.
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if torch.is_inference_mode_enabled():
            # In that mode a parameter cannot take the gathered values, and torch_xla cannot make a view of one.
            with torch.inference_mode(False), torch.no_grad():
                return self(*args, **kwargs)
        wrappers: list[Root | ParameterGroup] = [] if self._root.is_open else [self._root]
        wrappers += [group for group in self._groups if not self._is_inside(group)]
        if not wrappers:
            return self._method(*args, **kwargs)
        inputs = _floats_in((args, kwargs))
        if self._dtype and any(each.dtype != self._dtype for each in inputs):
            args, kwargs = map_leaves(self._cast, (args, kwargs), "input", Tensor)
            inputs = _floats_in((args, kwargs))
        call = functools.partial(self._method, *args, **kwargs)
        for wrapper in reversed(wrappers):
            call = functools.partial(wrapper.run, call, inputs)
        return call()

    def _is_inside(self, group: ParameterGroup) -> bool:
        """Whether this call is part of the block's forward pass, or of its recomputation."""
        return group.running or (in_backward() and group.has_full_params and group.block is not self._module)

    def _cast(self, leaf: Any, _path: object) -> Any:
        return leaf.to(self._dtype) if is_xla_float(leaf) else leaf


def _floats_in(data: Any) -> list[Tensor]:
    found = []

    def note(leaf: Any, _path: object) -> Any:
        if is_xla_float(leaf):
            found.append(leaf)
        return leaf

    map_leaves(note, data, "input", Tensor)
    return found

"""Keeping a view tied to its base across a sync, which without functionalization turns it into a copy."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from operator import attrgetter
from typing import Any

import torch
import torch_xla
from torch import Tensor

_VIEWS = """
    select.int slice.Tensor unbind.int split.Tensor split_with_sizes.default view.default t.default transpose.int
    permute.default squeeze.default squeeze.dim unsqueeze.default diagonal.default
"""
_views: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()


@functools.cache
def note_views() -> Any:
    """The kernels last as long as the returned library, which the cache keeps alive."""
    library: Any = torch.library.Library("aten", "IMPL")
    for name in _VIEWS.split():
        operator = attrgetter(name)(torch.ops.aten)
        stock = torch.library.get_kernel(operator, "AutogradXLA").call_boxed
        library.impl(operator, functools.partial(_noting, stock), "AutogradXLA", with_keyset=True)
    return library


def _noting(stock: Any, keys: Any, values: Tensor, /, *args: Any, **kwargs: Any) -> Any:
    result = stock(keys, values, *args, **kwargs)
    # The views of a forward or a backward pass end with their step.
    if not (values.requires_grad and torch.is_grad_enabled()) and torch._C._current_graph_task_id() == -1:
        _views.update({id(view): view for view in (result if isinstance(result, list) else [result])})
    return result


@contextmanager
def keeping_views() -> Iterator[None]:
    """Surround a sync. The views stay out of its graph, and are taken from their bases again afterwards."""
    with torch.no_grad():
        kept = [(view, base) for view in list(_views.values()) if (base := view._base) is not None]
        kept = [(view, base) for view, base in kept if _is_tied(view, base)]
        for view, base in kept:
            torch_xla._XLAC._replace_xla_tensor(view, base)
    try:
        yield
    finally:
        with torch.no_grad():
            for view, base in kept:
                torch_xla._XLAC._replace_xla_tensor(view, view._view_func_unsafe(base))
        _views.clear()
        _views.update({id(view): view for view, _ in kept})


def _is_tied(view: Tensor, base: Tensor) -> bool:
    """Not after `.data` was assigned, the shape was changed in place, or the script synced by itself."""
    alias = torch_xla._XLAC._xla_get_tensor_view_alias_id
    return bool(alias(view) == alias(base) != 0 and view._view_func_unsafe(base).shape == view.shape)

"""The functions of torch that the bridge replaces, after torch/core/torch_overwrites.py."""

from __future__ import annotations

import functools
import importlib
import pickle
from collections.abc import Callable, Collection
from types import SimpleNamespace
from typing import Any

import torch

from accelerators_hpu.simulation.habana import _native

_GROUP_OPTIONS = ("init_method", "timeout", "world_size", "rank", "store", "group_name", "pg_options")


def install() -> None:
    if _native.MACHINE.recent:
        _replace(torch.distributed, "init_process_group", _init_process_group, (*_GROUP_OPTIONS, "device_id"))
    else:
        _replace(torch.distributed, "init_process_group", _init_process_group, _GROUP_OPTIONS)
        _replace(torch.distributed, "new_group", _new_group)
    if _native.LAZY:
        _replace(torch, "save", _save)
        _replace(torch, "load", _load)
        _replace(torch.serialization, "_load", _load_archive)


def _replace(module: Any, name: str, replacement: Callable[..., Any], *settings: Any) -> None:
    """The vendor uses `wraps` too, so `inspect.signature` still shows parameters that the replacement lacks."""
    stock = getattr(module, name)

    @functools.wraps(stock)
    def replaced(*args: Any, **options: Any) -> Any:
        return replacement(stock, *settings, *args, **options)

    setattr(module, name, replaced)


def _init_process_group(stock: Any, known: Collection[str], backend: str | None, *args: Any, **options: Any) -> Any:
    for name in options.keys() - known:
        raise TypeError(f"init_process_group() got an unexpected keyword argument {name!r}")
    return stock(backend, *args, **options)


def _new_group(stock: Any, ranks: Any = None, timeout: Any = None, backend: Any = None, pg_options: Any = None) -> Any:
    return stock(ranks, timeout, backend, pg_options)


def _save(stock: Any, obj: Any, f: Any, pickle_module: Any = pickle, pickle_protocol: int = 4, **options: Any) -> None:
    """Each tensor is copied on its own, so ties are lost; and stock torch's safe loader refuses protocol 4."""
    stock(_rebuild(obj, lambda tensor: tensor.detach().clone().cpu()), f, pickle_module, pickle_protocol, **options)


def _load(
    stock: Any, f: Any, map_location: Any = None, pickle_module: Any = pickle, weights_only: Any = False, **options: Any
) -> Any:
    """Unsafe by default. Everything is read onto the CPU, and moved afterwards."""
    loaded = stock(f, "cpu", None if weights_only is True else pickle_module, weights_only=weights_only, **options)
    target = map_location.get("cpu") if isinstance(map_location, dict) else map_location
    if target in (None, "cpu"):
        return loaded
    return _rebuild(loaded, lambda tensor: target(tensor, tensor.device) if callable(target) else tensor.to(target))


def _rebuild(data: Any, convert: Callable[[torch.Tensor], Any]) -> Any:
    """Subclasses of dict, list and tuple come out as their bases."""
    if isinstance(data, dict):
        return {key: _rebuild(value, convert) for key, value in data.items()}
    if isinstance(data, list | tuple) and not isinstance(data, torch.Size):
        return (list if isinstance(data, list) else tuple)(_rebuild(item, convert) for item in data)
    return convert(data) if isinstance(data, torch.Tensor) else data


def _load_archive(stock: Any, archive: Any, map_location: Any, pickle_module: Any, *args: Any, **options: Any) -> Any:
    """The vendor brings a `weights_only` loader that reads protocol 4 (torch/utils/_weights_only_unpickler.py)."""
    if pickle_module.__name__ == "torch._weights_only_unpickler" and archive.get_record("data.pkl")[1] == 4:
        pickle_module = SimpleNamespace(Unpickler=_WeightsOnlyUnpickler)
    return stock(archive, map_location, pickle_module, *args, **options)


class _WeightsOnlyUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        rules = importlib.import_module("torch._weights_only_unpickler")
        allowed = rules._get_allowed_globals() | rules._get_user_allowed_globals()
        if f"{module}.{name}" not in allowed:
            raise pickle.UnpicklingError(f"Unsupported global: GLOBAL {module}.{name} was not an allowed global")
        return allowed[f"{module}.{name}"]

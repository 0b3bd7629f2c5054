"""The entries of a user's `state`, and the names that their parameters are stored under."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from accelerators._ops.wrappers import unwrap
from accelerators._runtime.gradients import note_each_step
from accelerators._storage.steps.keys import RESERVED, KeyPath, dotted
from accelerators._utils.parameters import parameters_of
from accelerators.distributed.layout.pieces import is_dense, local_part
from accelerators.errors import ArgumentError
from accelerators.protocol import Loader

ParameterNames = dict[int, list[tuple[str, str]]]
"""For each of an optimizer's parameters, by `id`: its names in the optimizer's state and in the checkpoint."""


def is_stateful(value: Any) -> bool:
    methods = (getattr(type(value), name, None) or _own(value, name) for name in ("state_dict", "load_state_dict"))
    return all(map(callable, methods))


@dataclass
class Entry:
    """One value of the state. A container that holds modules, optimizers or the like gives an entry for each item."""

    path: KeyPath
    value: Any
    parent: Any
    key: Any

    @property
    def name(self) -> str:
        return dotted(self.path)


class ModuleState:
    """A module's state dict, with the keys that it would have if no part of it were wrapped or compiled."""

    def __init__(self, model: torch.nn.Module) -> None:
        self.module = unwrap(model)
        self.state_dict = self.module.state_dict(keep_vars=True)
        inner = self.module.named_modules(remove_duplicate=False)
        self._wrappers = {name for name, module in inner if unwrap(module) is not module}
        self.keys = {self._bare(key): key for key in self.state_dict}
        self.values = {bare: self.state_dict[key] for bare, key in self.keys.items()}

    @functools.cached_property
    def parameter_names(self) -> dict[int, list[str]]:
        """By `id`. A tied parameter has several."""
        names = defaultdict(list)
        for name, value in self.values.items():
            names[id(value)].append(name)
        for key, parameter in self.module.named_parameters():
            if id(parameter) not in names:  # A hook has left it out of the state dict, or put a copy there.
                names[id(parameter)].append(self._bare(key))
        return dict(names)

    def _bare(self, key: str) -> str:
        if not self._wrappers:
            return key
        parts = key.split(".")
        return ".".join(
            part
            for index, part in enumerate(parts)
            if part not in ("module", "_orig_mod") or ".".join(parts[:index]) not in self._wrappers
        )


class Entries:
    def __init__(self, state: Mapping[str, Any]) -> None:
        if not isinstance(state, Mapping) or not state:
            found = "empty" if isinstance(state, Mapping) else f"a {type(state).__name__}"
            raise ArgumentError(f'The state is {found}, but must be a dict such as {{"model": model}}.')
        for key in state:
            if not isinstance(key, str) or not key or key.partition(".")[0] == RESERVED:
                raise ArgumentError(f"The state has the key {key!r}. Its keys must be names other than {RESERVED!r}.")
        self.all = [entry for key, value in state.items() for entry in _expand(Entry((key,), value, state, key))]
        modules = (entry for entry in self.all if isinstance(entry.value, torch.nn.Module))
        self.modules = {entry.name: ModuleState(entry.value) for entry in modules}
        self.loaders = [entry for entry in self.all if isinstance(entry.value, Loader)]
        self.optimizers = [entry for entry in self.all if isinstance(entry.value, torch.optim.Optimizer)]
        plain = (entry for entry in self.all if not is_stateful(entry.value))
        self._loose = {name: tensor for entry in plain for name, tensor in _tensors_in(entry.value, entry.name)}

    def trained_objects(self) -> list[Any]:
        """What tells this run's state from that of another run in the same process."""
        modules = (state.module for state in self.modules.values())
        return [*modules, *(entry.value for entry in self.optimizers), *self._loose.values()]

    def watch_steps(self) -> None:
        """From now on, a gradient that one of the optimizers has used is known as such, and is not saved."""
        for entry in self.optimizers:
            note_each_step(entry.value)

    @functools.cached_property
    def parameters(self) -> dict[str, torch.Tensor]:
        """All that can have a gradient, each under its first name in the checkpoint."""
        found: dict[int, tuple[str, torch.Tensor]] = {}
        for key, state in self.modules.items():
            for parameter in state.module.parameters():
                found.setdefault(id(parameter), (f"{key}.{state.parameter_names[id(parameter)][0]}", parameter))
        for name, tensor in self._loose.items():
            if tensor.is_leaf and tensor.requires_grad:
                found.setdefault(id(tensor), (name, tensor))
        for entry in self.optimizers:
            names = self.parameter_names(entry)
            for tensor in parameters_of(entry.value):
                found.setdefault(id(tensor), (names[id(tensor)][0][1], tensor))
        return dict(found.values())

    def tensors_of_models(self) -> Iterator[torch.Tensor]:
        yield from self.parameters.values()
        for state in self.modules.values():
            yield from state.module.buffers()

    def parameter_names(self, entry: Entry) -> ParameterNames:
        """The first name is that in the bare module, as in torch's own checkpoints, if one module holds all of them."""
        wanted = {id(parameter): parameter for parameter in parameters_of(entry.value)}
        for key in self._modules_with.get(next(iter(wanted), 0), ()):
            if wanted.keys() <= (names := self.modules[key].parameter_names).keys():
                return {each: [(name, f"{key}.{name}") for name in names[each]] for each in wanted}
        found = {}
        for each, parameter in wanted.items():
            keys = self._modules_with.get(each, ())
            full = [f"{key}.{name}" for key in keys for name in self.modules[key].parameter_names[each]]
            full += self._loose_names.get(each) or self._loose_names.get(_memory(parameter), [])
            found[each] = [(name, name) for name in full]
        if missing := sum(not names for names in found.values()):
            raise ArgumentError(
                f"{missing} of the {len(wanted)} parameters of {entry.name!r} belong to no module in the state, so "
                "they have no names. Put their module, or a dict of them, in the state, and build the optimizer after "
                "to() or shard()."
            )
        return found

    @functools.cached_property
    def _modules_with(self) -> dict[int, list[str]]:
        keys = defaultdict(list)
        for key in sorted(self.modules):
            for each in self.modules[key].parameter_names:
                keys[each].append(key)
        return dict(keys)

    @functools.cached_property
    def _loose_names(self) -> dict[object, list[str]]:
        """By `id`, and by memory too, since a state dict such as peft's holds detached tensors."""
        names: dict[object, list[str]] = defaultdict(list)
        for name, tensor in self._loose.items():
            for key in {id(tensor), _memory(tensor)}:
                names[key].append(name)
        return dict(names)


def _tensors_in(value: Any, name: str) -> Iterator[tuple[str, torch.Tensor]]:
    if isinstance(value, torch.Tensor):
        yield name, value
    elif isinstance(value, (Mapping, list, tuple)):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            if type(item) not in (int, float, str):
                yield from _tensors_in(item, f"{name}.{key}")


def _memory(tensor: torch.Tensor) -> object:
    """Equal for a tensor and its `detach()`, except on a lazy device, where no tensor has an address."""
    local = local_part(tensor) if is_dense(tensor) else None
    address = local is not None and local.device.type != "xla" and local.data_ptr()
    return (address, tensor.shape, tensor.dtype) if address else id(tensor)


def _expand(entry: Entry) -> Iterator[Entry]:
    if is_stateful(entry.value) or not _holds_stateful(entry.value, entry.name):
        yield entry
        return
    is_mapping = isinstance(entry.value, Mapping)
    for key, item in entry.value.items() if is_mapping else enumerate(entry.value):
        yield from _expand(Entry((*entry.path, str(key) if is_mapping else key), item, entry.value, key))


def _holds_stateful(value: Any, name: str, depth: int = 0) -> bool:
    if depth > 100:
        raise ArgumentError(f"{name!r} in the state holds itself, or is nested more than 100 deep. Flatten it.")
    items = value.values() if isinstance(value, Mapping) else value if isinstance(value, (list, tuple)) else ()
    candidates = (item for item in items if type(item) not in (int, float, str))
    return any(is_stateful(item) or _holds_stateful(item, name, depth + 1) for item in candidates)


def _own(value: Any, name: str) -> Any:
    """An attribute that the class lacks. Dicts with attribute access raise KeyError, or make up a value."""
    return None if isinstance(value, Mapping) else getattr(value, name, None)

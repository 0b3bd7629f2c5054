"""Walking nests of containers, and rebuilding them as the same types without touching the originals."""

from __future__ import annotations

import copy
import dataclasses
from collections import UserList, deque
from collections.abc import Callable, Mapping, MutableMapping
from types import SimpleNamespace
from typing import Any

from accelerators.errors import ArgumentError

Path = Any
"""The root's name, or a pair of the parent's path and a key. It becomes text only when an error needs it."""

_DEEPEST = 100


class _Attribute(str):
    """A step of a path that is written with a dot."""


def show(path: Path) -> str:
    if isinstance(path, str):
        return path
    parent, key = path
    if isinstance(key, _Attribute):
        return f"{show(parent)}.{key}"
    return f'{show(parent)}["{key}"]' if isinstance(key, str) else f"{show(parent)}[{key!r}]"


def map_leaves(
    function: Callable[[Any, Path], Any], data: Any, path: Path, leaf_type: type | tuple[type, ...], depth: int = 0
) -> Any:
    """Apply `function` to everything that is not a container.

    An instance of `leaf_type` is never looked into, and is found in the attributes of a dict or list subclass too.
    """
    if depth > _DEEPEST:
        raise ArgumentError(f"{show(path)[:60]}... holds itself, or is nested more than {_DEEPEST} deep. Flatten it.")
    depth += 1
    # The two plain cases are spelt out, since every batch of a training loop passes here.
    if type(data) is dict:
        return {
            key: function(item, (path, key))
            if isinstance(item, leaf_type)
            else map_leaves(function, item, (path, key), leaf_type, depth)
            for key, item in data.items()
        }
    if type(data) is list:
        return [map_leaves(function, item, (path, index), leaf_type, depth) for index, item in enumerate(data)]
    if isinstance(data, leaf_type):
        return function(data, path)

    def visit(item: Any, key: object) -> Any:
        return map_leaves(function, item, (path, key), leaf_type, depth)

    if isinstance(data, Mapping):
        rebuilt = _with_items(data, {key: visit(item, key) for key, item in data.items()})
    elif isinstance(data, (list, tuple, UserList, deque)):
        rebuilt = _with_elements(data, [visit(item, index) for index, item in enumerate(data)])
    elif isinstance(data, SimpleNamespace) or (dataclasses.is_dataclass(data) and not isinstance(data, type)):
        return _with_fields(data, visit)
    else:
        return function(data, path)
    for name, item in list(getattr(data, "__dict__", {}).items()):
        if isinstance(item, leaf_type) and rebuilt is not data and vars(rebuilt).get(name, item) is item:
            vars(rebuilt)[name] = visit(item, _Attribute(name))
    return rebuilt


def _shallow_copy(container: Any) -> Any:
    """A copy that can be filled without changing the original, also where the items live in an attribute."""
    try:
        clone = copy.copy(container)
    except (TypeError, KeyError):
        # copy() calls the constructor of some dict subclasses, and trips over a __getattr__ that raises KeyError.
        kind: Any = type(container)
        clone = kind.__new__(kind)
        vars(clone).update(vars(container))
    attributes = getattr(container, "__dict__", {})
    if attributes is container:
        clone.__dict__ = clone
    elif attributes and not isinstance(container, (dict, list)):
        vars(clone).update(
            {name: copy.copy(item) for name, item in attributes.items() if isinstance(item, (dict, list))}
        )
    return clone


def _with_items(mapping: Mapping[Any, Any], items: dict[Any, Any]) -> Any:
    if isinstance(mapping, MutableMapping):
        try:
            clone = _shallow_copy(mapping)
            for key, item in items.items():
                clone[key] = item
        except TypeError:
            pass  # A frozen subclass of dict.
        else:
            return clone
    return type(mapping)(items)  # type: ignore[call-arg]


def _with_elements(sequence: Any, elements: list[Any]) -> Any:
    if not isinstance(sequence, tuple):
        clone = _shallow_copy(sequence)
        clone.clear()
        clone.extend(elements)
        return clone
    if all(new is old for new, old in zip(elements, sequence, strict=True)):
        return sequence
    try:
        clone = tuple.__new__(type(sequence), elements)
    except TypeError:
        return type(sequence)(elements)  # One written in C, such as the result of torch.max.
    getattr(clone, "__dict__", {}).update(getattr(sequence, "__dict__", {}))
    return clone


def _with_fields(record: Any, visit: Callable[[Any, object], Any]) -> Any:
    """Copy rather than construct: that keeps `init=False` fields, and does not run `__post_init__` again."""
    declared = [field.name for field in dataclasses.fields(record)] if dataclasses.is_dataclass(record) else []
    clone = object.__new__(type(record)) if declared else copy.copy(record)
    for name in dict.fromkeys([*declared, *getattr(record, "__dict__", {})]):
        if hasattr(record, name):
            object.__setattr__(clone, name, visit(getattr(record, name), _Attribute(name)))
    return clone

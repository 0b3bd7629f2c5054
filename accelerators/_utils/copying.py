"""Copying a container so that the copy can be filled anew, while its tensors stay shared."""

from __future__ import annotations

import copy
from collections import OrderedDict, defaultdict
from collections.abc import MutableMapping, MutableSequence, MutableSet
from functools import partial
from types import FunctionType, MemberDescriptorType, SimpleNamespace
from typing import Any

import torch

_MUTABLE = (MutableMapping, MutableSequence, MutableSet, SimpleNamespace)


def attributes(instance: object) -> dict[str, Any]:
    """What an object holds in its slots and its `__dict__`."""
    found = {}
    for kind in type(instance).__mro__:
        for name, member in vars(kind).items() if "__slots__" in vars(kind) else ():
            if isinstance(member, MemberDescriptorType):
                try:
                    found[name] = member.__get__(instance)
                except AttributeError:
                    continue  # The slot is empty.
    return found | (vars(instance) if type(instance).__dictoffset__ else {})


def set_attribute(instance: object, name: str, value: Any) -> None:
    """Write one of `attributes`, past any `__setattr__` or property that would freeze or validate it."""
    if isinstance(slot := getattr(type(instance), name, None), MemberDescriptorType):
        slot.__set__(instance, value)
    else:
        vars(instance)[name] = value


def bare_copy(instance: Any) -> Any:
    """A copy that runs none of the class's own code, such as `__post_init__` or a validator."""
    kind = type(instance)
    base: Any = next(each for each in kind.__mro__ if not isinstance(each.__new__, FunctionType))
    clone = base.__new__(kind)
    for name, value in attributes(instance).items():
        set_attribute(clone, name, value)
    return clone


def independent_copy(value: Any, copies: dict[int, Any] | None = None) -> Any:
    """A copy that shares no storage of items with the original, even where they live in a slot or an inner container.

    Args:
        value: A container, or an object that has a `to` method.
        copies: What has been copied so far, by the original's id, so that a cycle ends.
    """
    copies = {} if copies is None else copies
    inner = partial(_copy_item, copies)
    clone = copies[id(value)] = _shallow_copy(value)
    if type(value) in (dict, OrderedDict, defaultdict):
        clone.update({key: inner(item) for key, item in value.items()})
    elif type(value) is list:
        clone[:] = map(inner, value)
    elif type(value).__dictoffset__ and vars(value) is value:
        clone.__dict__ = clone  # A dict whose items are its attributes.
    elif clone is not value:
        for name, item in attributes(value).items():
            if (copied := inner(item)) is not item:
                set_attribute(clone, name, copied)
    return clone


def _copy_item(copies: dict[int, Any], item: Any) -> Any:
    """Not a closure: one that calls itself keeps the tensors alive, and a lazy device makes those a graph's outputs."""
    if isinstance(item, (torch.Tensor, torch.nn.Module)):
        return item
    if type(item) is tuple:
        return tuple(_copy_item(copies, each) for each in item)
    if id(item) in copies:
        return copies[id(item)]
    return independent_copy(item, copies) if isinstance(item, _MUTABLE) or hasattr(type(item), "to") else item


def _shallow_copy(value: Any) -> Any:
    try:
        return copy.copy(value)
    except (TypeError, KeyError, RecursionError):
        # copy() calls the constructor of some dict subclasses, and trips over a __getattr__ that looks up items.
        clone = bare_copy(value)
        if isinstance(value, dict):
            dict.update(clone, value)
        return clone

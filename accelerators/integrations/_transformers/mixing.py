"""Mixing our classes into another library's, so that it keeps its defaults and its overrides."""

from __future__ import annotations

import dataclasses
import inspect
from collections.abc import Callable
from typing import Any

from accelerators import ArgumentError

OWN_FIELDS = ("device", "shard")
_FIELDS = "__dataclass_fields__"


class _Declared:
    """A first base whose fields `dataclass` reads last, so that they win."""


def keep_above_base(cls: type, overrides: type) -> None:
    """Move `overrides` behind the classes that were mixed in, which then wrap its methods as they wrap its base's."""
    parents, base = list(cls.__mro__[1:-1]), overrides.__bases__[0]
    if parents.index(overrides) + 1 < parents.index(base):
        parents.remove(overrides)
        parents.insert(parents.index(base), overrides)
        cls.__bases__ = tuple(parents)


def join_dataclasses(cls: type, ours: type) -> None:
    """Put one dataclass between a class and its bases, in which each field has the default that was declared last.

    A dataclass passes on all its fields, inherited ones too. So of two subclasses of `TrainingArguments`, the first
    would silently put back every default that the second has changed, such as the learning rate.
    """
    is_joined = _Declared in cls.__bases__[0].__bases__
    if is_joined or sum(map(dataclasses.is_dataclass, cls.__bases__)) < 2:
        return
    parents = cls.__mro__[1:]
    fields: dict[str, dataclasses.Field[Any]] = {}
    for parent in reversed(parents):
        declared = _declared_by(parent)
        if not issubclass(parent, ours) and (taken := declared.keys() & OWN_FIELDS):
            raise ArgumentError(
                f"{parent.__name__} has a field {min(taken)!r}, which {ours.__name__} needs for itself. Rename it."
            )
        if parent is ours and fields["optim"] is not getattr(ours.__base__, _FIELDS)["optim"]:
            del declared["optim"]  # The other class has chosen its own.
        fields |= declared
    first = dataclasses.make_dataclass("Declared", (), bases=(_Declared,), init=False, repr=False, eq=False)
    vars(first)[_FIELDS].update(fields)
    joined: Any = type(cls.__name__, (first, *cls.__bases__), {"__module__": __name__, "__doc__": cls.__doc__})
    dataclasses.dataclass(joined, repr=False)
    writers = (parent for parent in parents if parent is not ours and "__init__" in vars(parent))
    if (writer := next(writers, None)) and _has_written_init(writer):
        if issubclass(writer, ours):
            raise ArgumentError(
                f"{writer.__name__} has an __init__ of its own, which would reset the defaults of the other bases of "
                f"{cls.__name__}. Derive it from on_device() of that other class instead."
            )
        optim = fields["optim"]
        joined.__init__ = _with_own_fields(writer, optim.default if optim is vars(ours)[_FIELDS]["optim"] else None)
    cls.__bases__ = (joined,)


def _declared_by(cls: type) -> dict[str, dataclasses.Field[Any]]:
    inherited = {id(field) for parent in cls.__mro__[1:] for field in vars(parent).get(_FIELDS, {}).values()}
    own = {} if _Declared in cls.__bases__ else vars(cls).get(_FIELDS, {})
    return {name: field for name, field in own.items() if id(field) not in inherited}


def _has_written_init(cls: type) -> bool:
    """Whether a subclass of a dataclass has an `__init__` that `dataclass` did not generate."""
    code = getattr(vars(cls).get("__init__"), "__code__", None)
    return dataclasses.is_dataclass(cls) and code is not None and code.co_filename not in ("<string>", __file__)


def _with_own_fields(writer: Any, optim: object) -> Callable[..., None]:
    signature = inspect.signature(writer.__init__)
    named = [each for each in signature.parameters.values() if each.kind is not each.VAR_KEYWORD]
    rest = [each for each in signature.parameters.values() if each.kind is each.VAR_KEYWORD]

    def init(self: Any, *args: Any, device: str | None = None, shard: Any = False, **kwargs: Any) -> None:
        self.device, self.shard = device, shard
        if optim and rest and "optim" not in signature.parameters:
            kwargs.setdefault("optim", optim)
        writer.__init__(self, *args, **kwargs)

    added = [inspect.signature(init).parameters[name] for name in OWN_FIELDS if name not in signature.parameters]
    vars(init)["__signature__"] = signature.replace(parameters=[*named, *added, *rest])
    return init

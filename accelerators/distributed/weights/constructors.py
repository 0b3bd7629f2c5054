"""What a module's constructor does to its tensors, read from its bytecode.

On `meta` a write leaves no values. It raises the tensor's version, but not if it goes through `.data`, if torch skips
it there, or if the layer is deep-copied afterwards. And a tie does not show which of its layers made the tensor.
"""

from __future__ import annotations

import dis
import functools
import inspect
import sys
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from types import CodeType, FunctionType

import torch

INITIALIZERS = (
    *("reset_parameters", "_reset_parameters", "_init_weights"),
    *("init_weights", "initialize_weights", "_initialize_weights"),
)
"""The methods that `shard` runs for a module on `meta`."""

_TAKING_NOTHING = frozenset(INITIALIZERS) - {"_init_weights", "_initialize_weights"}
_LIBRARIES = ("torch", "transformers", "peft")
_INIT_FUNCTIONS = frozenset(name for name in dir(torch.nn.init) if name.endswith("_") and not name.startswith("_"))
_FILLING_METHODS = frozenset({"zero_", "fill_"})
_SKIPPED_ON_META = frozenset({"trunc_normal_", "orthogonal_", "sparse_", "dirac_"})


@dataclass(frozen=True)
class Statement:
    names: tuple[str, ...]
    """The variables, attributes and strings that it mentions, in the order in which they are evaluated."""
    stored: str | None
    """The attribute that it assigns to, or "[]" for an item."""
    function: str
    is_library: bool
    has_numbers: bool = False

    @property
    def configures_an_initializer(self) -> bool:
        """Whether it calls one with arguments, as in `self.init_weights(std)`. `shard` can only call it without."""
        is_call = self.stored is None and not self.is_library
        after = [len(self.names) - at - 1 for at, name in enumerate(self.names) if at and name in _TAKING_NOTHING]
        return is_call and "apply" not in self.names and bool(after) and (after[0] > 0 or self.has_numbers)

    @property
    def writes_unseen(self) -> bool:
        """Whether it writes to a tensor in a way that leaves the version as it is."""
        in_place = self.stored == "[]" or any(name.endswith("_") and not name.endswith("__") for name in self.names)
        through_data = self.stored == "data" or ("data" in self.names and in_place)
        return through_data or not _SKIPPED_ON_META.isdisjoint(self.names)

    @property
    def initializes(self) -> bool:
        is_plain = "init" in self.names or (bool(self.names) and self.names[0] in _INIT_FUNCTIONS)
        return self.writes_unseen or (is_plain and not _INIT_FUNCTIONS.isdisjoint(self.names))

    @property
    def initializes_unseen(self) -> bool:
        """Whether it plainly gives a layer's tensor its starting values, and leaves the version as it is."""
        fills = not _INIT_FUNCTIONS.isdisjoint(self.names) or not _FILLING_METHODS.isdisjoint(self.names)
        unseen = "data" in self.names or not _SKIPPED_ON_META.isdisjoint(self.names)
        return fills and unseen and "grad" not in self.names

    def named(self, tensors: Collection[str]) -> list[str]:
        """Those of a module's tensors whose whole path it mentions."""
        mentioned = {*self.names, self.stored}
        return [name for name in tensors if mentioned.issuperset(words(name))]

    def written(self, tensors: Collection[str]) -> list[str]:
        """Those of a module's tensors to which it may give values."""
        if self.stored and "Parameter" in self.names:  # As in `self.head.weight = nn.Parameter(...)`.
            return [name for name in self.named(tensors) if name.endswith(f".{self.stored}")]
        if not self.initializes:
            return []
        return self.named(tensors) or [name for name in tensors if words(name)[-1] in self.names] or list(tensors)


def words(name: str) -> list[str]:
    """The parts of a dotted name, without the positions in lists."""
    return [part for part in name.split(".") if not part.isdigit()] or [name]


def is_library(owner: object) -> bool:
    """Whether a class or a function is from torch, transformers or peft, whose initialisers are complete."""
    package = (getattr(owner, "__module__", None) or "").partition(".")[0]
    return package in _LIBRARIES or package in sys.stdlib_module_names - {"__main__"}


def constructor_of(module: object) -> tuple[Statement, ...]:
    """The statements of a module's constructors, and of the methods and helpers that they mention."""
    kind: type = type(module)
    return _constructor_of(kind)


@functools.lru_cache(maxsize=1024)
def _constructor_of(kind: type) -> tuple[Statement, ...]:
    functions = [vars(base)["__init__"] for base in kind.__mro__ if "__init__" in vars(base)]
    found = []
    for function in functions:
        if not isinstance(function, FunctionType):
            continue
        statements = list(statements_of(function.__code__, function.__qualname__, library=is_library(function)))
        found += statements
        mentioned = {name for each in statements for name in each.names}
        mentioned -= {name for name in INITIALIZERS if hasattr(kind, name)}
        callees = (getattr(kind, name, None) or function.__globals__.get(name) for name in sorted(mentioned))
        wrapped = getattr(function, "__wrapped__", None)
        functions += [each for each in (wrapped, *callees) if is_followed(each) and each not in functions]
    return tuple(found)


def is_followed(function: object) -> bool:
    return isinstance(function, FunctionType) and (not is_library(function) or function.__name__ == "__init__")


def statements_of(
    code: CodeType, function: str, *, library: bool = False, end: int | None = None
) -> Iterator[Statement]:
    """With `end`, only those before that instruction, and not those of the functions that it defines by name."""
    names: list[str] = []
    has_numbers = False
    for instruction in dis.get_instructions(code):
        operation, value = instruction.opname, instruction.argval
        is_last = end is not None and instruction.offset >= end
        if is_last or operation.startswith(("STORE_", "POP_", "RETURN_")):
            stored = {"STORE_ATTR": value, "STORE_SUBSCR": "[]", "STORE_SLICE": "[]"}.get(operation)
            yield Statement(tuple(names), stored, function, library, has_numbers)
            names, has_numbers = [], False
            if is_last:
                return
        elif isinstance(value, CodeType):
            is_class = not value.co_flags & inspect.CO_OPTIMIZED
            if not is_class and (end is None or value.co_name.startswith("<")):
                yield from statements_of(value, function, library=library)
        elif operation.startswith("LOAD_"):
            has_numbers |= isinstance(value, (int, float))
            names += [each for each in (value if isinstance(value, tuple) else (value,)) if isinstance(each, str)]

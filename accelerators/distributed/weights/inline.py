"""Refusing a module on `meta` whose starting values came from code that `shard` cannot run again."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping

from torch import nn

from accelerators._utils.messages import list_names
from accelerators.distributed.weights.callers import written_by_callers
from accelerators.distributed.weights.constructors import INITIALIZERS, constructor_of
from accelerators.distributed.weights.meta import named_tensors
from accelerators.errors import ArgumentError


def refuse_inline_values(
    module: nn.Module,
    wanted: Collection[str],
    paths: Iterable[str],
    by_layer: Mapping[str, int],
    in_all: Mapping[str, int],
) -> None:
    """Raise if a constructor, or code after it, wrote to one of the wanted tensors.

    Args:
        module: As its constructor left it.
        wanted: All names of the tensors that the initialisers are to fill.
        paths: The modules around them.
        by_layer: How often the `reset_parameters` of a tensor's own layer writes to it.
        in_all: How often all the initialisers do that have run on `meta`.
    """
    versions = {name: each._version for name, each in named_tensors(module).items() if name in wanted}
    culprits: dict[str, str] = {}
    redone = set()
    for path in paths:
        start, owner = f"{path}." if path else "", module.get_submodule(path)
        if call := next((each for each in constructor_of(owner) if each.configures_an_initializer), None):
            method = next(name for name in call.names if name in INITIALIZERS)
            raise ArgumentError(
                f"{call.function}() calls {method}() with arguments, but on meta that left no values, and shard() can "
                "only call it without. Keep the arguments in attributes, pass weights=, or build the module on the CPU."
            )
        statements = [each for each in constructor_of(owner) if each.initializes or "Parameter" in each.names]
        inside = list(named_tensors(owner)) if statements else []
        for statement in statements:
            for name in (start + each for each in statement.written(inside) if start + each in wanted):
                if statement.is_library:
                    redone.add(name)
                # An unchanged version shows that a write which would have raised it was in a branch not taken.
                elif statement.writes_unseen or not 0 < versions[name] == by_layer.get(name):
                    culprits[name] = f"{statement.function}()"
    culprits = {name: by for name, by in written_by_callers(module) if name in wanted} | culprits
    for name, version in versions.items():
        if version > in_all[name] and name not in redone:
            culprits.setdefault(name, "Code outside the module's initialisers")
    if culprits:
        first = next(iter(culprits.values()))
        raise ArgumentError(
            f"{first} sets {list_names(name for name, by in culprits.items() if by == first)}, but on meta that left "
            "no values, and shard() cannot run it again. Move that code into an init_weights() method of the model, "
            "pass weights=, or build the module on the CPU."
        )

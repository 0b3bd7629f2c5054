"""Finding a module's blocks, and which of them owns each parameter."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping

import torch
from torch import nn

from accelerators._compat import fsdp as private
from accelerators._utils.modules import names_by_first, parents_of
from accelerators.distributed.fsdp.plan import Unit
from accelerators.distributed.layout.dtensors import is_dtensor
from accelerators.errors import ArgumentError
from accelerators.protocol._parallel import Blocks


def find_blocks(module: nn.Module, blocks: Blocks | None) -> dict[str, nn.Module]:
    """The blocks by name, outer before inner. The module itself is never one of them."""
    if blocks is None:
        chosen = _default_blocks(module)
    else:
        matches = _as_test(blocks)
        chosen = [each for each in module.modules() if matches(each)]
        if not any(map(_has_parameters, chosen)):
            classes = sorted({type(each).__name__ for each in module.modules() if _has_parameters(each)})
            raise ArgumentError(
                f"blocks={getattr(blocks, '__name__', blocks)} matches no submodule that has parameters. "
                f"Choose among {', '.join(classes)}, or leave it out."
            )
    wanted = {id(block) for each in chosen if each is not module for block in _callable_parts(each)}
    # MultiheadAttention reads its projection's weights without calling it, so nothing would gather them.
    wanted -= {id(each.out_proj) for each in module.modules() if isinstance(each, nn.MultiheadAttention)}
    return {name: each for name, each in module.named_modules() if id(each) in wanted and _has_parameters(each)}


def outermost(blocks: Mapping[str, nn.Module]) -> list[nn.Module]:
    return [block for name, block in blocks.items() if blocks.keys().isdisjoint(parents_of(name))]


def make_units(module: nn.Module, blocks: Mapping[str, nn.Module]) -> list[Unit]:
    """A unit for each block, and one for the root. A block with a parameter tied to the outside joins its parent."""
    modules = dict(module.named_modules(remove_duplicate=False))
    names = names_by_first(module.named_parameters(remove_duplicate=False))
    shared: set[nn.Module] = set()
    for aliases in names.values():
        parents = [{modules[parent] for parent in parents_of(alias)} for alias in aliases]
        shared |= set.union(*parents) - set.intersection(*parents)
    units = {block: Unit(name, block, {}) for name, block in blocks.items() if block not in shared}
    root = Unit("", module, {})
    for name, parameter in module.named_parameters():
        around = (units[modules[parent]] for parent in parents_of(name) if modules[parent] in units)
        next(around, root).parameters[name] = parameter
    # The sort is stable, so blocks of one depth stay in the module's order.
    return [*sorted((unit for unit in units.values() if unit.parameters), key=lambda unit: -unit.name.count(".")), root]


def replace_tensors(module: nn.Module, replacements: Mapping[int, torch.Tensor]) -> None:
    """Replace parameters and buffers, given by their ids, wherever the module holds them. This keeps ties."""
    for each in module.modules():
        aliases = [(name, value) for name, value in vars(each).items() if type(value) is torch.Tensor]
        for name, tensor in (*each._parameters.items(), *each._buffers.items(), *aliases):
            if id(tensor) in replacements:
                setattr(each, name, replacements[id(tensor)])
        for name, held in list(vars(each).items()):
            if type(held) in (list, tuple) and any(id(item) in replacements for item in held):
                vars(each)[name] = type(held)(replacements.get(id(item), item) for item in held)
            elif type(held) is dict:
                held.update({key: replacements[id(item)] for key, item in held.items() if id(item) in replacements})


def saved_buffers(module: nn.Module) -> dict[str, torch.Tensor]:
    """A module's own buffers that are part of its state. The others are caches, which may differ between ranks."""
    buffers = module.named_buffers(recurse=False, remove_duplicate=False)
    return {
        name: each for name, each in buffers if name not in module._non_persistent_buffers_set and not is_dtensor(each)
    }


def _default_blocks(module: nn.Module) -> list[nn.Module]:
    names = {name for each in module.modules() for name in private.no_split_classes(each)}
    if named := [each for each in module.modules() if type(each).__name__ in names and each is not module]:
        return named
    lists = [each for each in module.modules() if isinstance(each, (nn.ModuleList, nn.Sequential))]
    if not lists:
        return []
    return list(max(lists, key=lambda each: sum(parameter.numel() for parameter in each.parameters())).children())


def _as_test(blocks: Blocks) -> Callable[[nn.Module], bool]:
    classes = tuple(blocks) if isinstance(blocks, (tuple, list, set, frozenset)) else (blocks,)
    types = tuple(each for each in classes if isinstance(each, type))
    if len(types) == len(classes):
        return lambda module: isinstance(module, types)
    if callable(blocks) and not isinstance(blocks, nn.Module):
        return blocks
    raise ArgumentError(
        f"blocks is {blocks!r:.80}, but must be a class, a tuple of classes, or a function that tests a submodule."
    )


def _callable_parts(module: nn.Module) -> Iterator[nn.Module]:
    """The module, or the members of a container that has no forward: parameters are gathered when a block is called."""
    if type(module).forward is not nn.Module.forward:
        yield module
    else:
        for child in module.children():
            yield from _callable_parts(child)


def _has_parameters(module: nn.Module) -> bool:
    return next(module.parameters(), None) is not None

"""`Device.full_state_dict`: a model's whole state on rank 0's host, gathered one tensor at a time."""

from __future__ import annotations

import inspect
from collections import defaultdict
from itertools import pairwise
from typing import Any, NamedTuple, cast

import torch
import torch.distributed as dist

from accelerators._ops.compile import uncompiled_name
from accelerators._ops.wrappers import unwrap
from accelerators._utils.messages import list_names
from accelerators.distributed.layout.boxes import layout_of
from accelerators.distributed.layout.copies import JobRanks, Kinds, live_copies, ranks_of
from accelerators.distributed.layout.extent import require_group, spans_ranks
from accelerators.distributed.layout.pieces import digest, whole_of
from accelerators.errors import ArgumentError
from accelerators.protocol import Device, Group

_WHAT = "full_state_dict"


class _Item(NamedTuple):
    value: Any
    like: Any
    """The parameter or buffer that tells which ranks hold it."""


def full_state_dict(
    device: Device, group: Group | None, model: torch.nn.Module | torch.optim.Optimizer, given: bool = False
) -> dict[str, Any]:
    """`group` is the user's if `given`, and else the job's, if it has one."""
    if not isinstance(model, (torch.nn.Module, torch.optim.Optimizer)):
        raise ArgumentError(f"full_state_dict takes the model, not {type(model).__name__}.")
    if given:
        require_group(group)
    # Otherwise rank 0 alone would run a lazy device's pending graph, and wait forever in a collective there.
    device.mark_step()
    if isinstance(model, torch.nn.Module):
        return _gather(group, given, model, _of_module(unwrap(model)))
    packed = model.state_dict()
    whole = _gather(group, given, model, _of_optimizer(model, packed))
    if group and group.rank:
        return {}
    state = {number: _filled(each, whole, f"parameter {number}") for number, each in _numbered(packed)}
    return {**packed, "state": {**packed["state"], **state}}


def _of_module(module: torch.nn.Module) -> dict[str, _Item]:
    # An override that leaves out frozen weights often takes no arguments. Its values are then known by their keys.
    accepted = inspect.signature(module.state_dict).parameters.values()
    can_keep = any(each.name == "keep_vars" or each.kind is each.VAR_KEYWORD for each in accepted)
    state = module.state_dict(keep_vars=True) if can_keep else module.state_dict()
    own = dict(module.named_parameters(remove_duplicate=False)) | dict(module.named_buffers(remove_duplicate=False))
    return {uncompiled_name(key): _Item(value, own.get(key, value)) for key, value in state.items()}


def _numbered(packed: dict[str, Any]) -> list[tuple[int, dict[str, Any]]]:
    numbers = (number for group in packed["param_groups"] for number in group["params"])
    return [(number, packed["state"][number]) for number in numbers if number in packed["state"]]


def _of_optimizer(optimizer: torch.optim.Optimizer, packed: dict[str, Any]) -> dict[str, _Item]:
    groups = zip(packed["param_groups"], optimizer.param_groups, strict=True)
    parameters = dict(each for numbered, own in groups for each in zip(numbered["params"], own["params"], strict=True))
    return {
        name: _Item(value, parameters[number])
        for number, state in _numbered(packed)
        for name, value in _flat(state, f"parameter {number}").items()
    }


def _flat(state: Any, name: str) -> dict[str, Any]:
    """One parameter's state, which may hold further dicts, as that of bitsandbytes does."""
    if not isinstance(state, dict):
        return {name: state}
    return dict(item for key, value in state.items() for item in _flat(value, f"{key} of {name}").items())


def _filled(state: Any, whole: dict[str, Any], name: str) -> Any:
    if not isinstance(state, dict):
        return whole[name]
    return {key: _filled(value, whole, f"{key} of {name}") for key, value in state.items()}


def _gather(group: Group | None, given: bool, model: object, items: dict[str, _Item]) -> dict[str, Any]:
    """The union of the ranks' items on the group's first rank, and nothing on the others."""
    # Tied weights stay one tensor, by which save_pretrained and torch.save know to write them once.
    firsts: dict[int, str] = {}
    first_keys = {key: firsts.setdefault(id(item.value), key) for key, item in items.items()}
    sources = _sources(group, given, model, items, first_keys) if group is not None else None
    keeps = group is None or group.rank == 0
    state: dict[str, Any] = {}
    if group is None or sources is None:
        for key, first in first_keys.items():
            state[key] = state[first] if first != key else _on_host(items[key], keeps)
        return state if keeps else {}
    ranks, rank = ranks_of(group), dist.get_rank()
    for key, (holders, first) in sources.items():
        if first != key and first in state:
            state[key] = state[first]
            continue
        value = _on_host(items[key], rank == holders[0]) if rank in holders else None
        if holders[0] != ranks[0]:
            value = group.broadcast_object(value, src=ranks.index(holders[0]))
        state[key] = value if keeps else None
    return state if keeps else {}


def _sources(
    group: Group, given: bool, model: object, items: dict[str, _Item], first_keys: dict[str, str]
) -> dict[str, tuple[JobRanks, str]] | None:
    """For each key of any rank: the ranks to take it from, and its first name if it is tied.

    None if every rank is known to have a copy or a piece of every item.
    """
    if not given and group.world_size == 1:
        return None
    kinds = Kinds()
    unsent = {id(buffer): each.ranks for each in live_copies() for buffer in each.unsent_buffers()}
    tensors = {key: item for key, item in items.items() if isinstance(item.like, torch.Tensor)}
    holders = {key: kinds.holders(item.like) or unsent.get(id(item.like)) for key, item in tensors.items()}
    known = {each for each in holders.values() if each}
    is_one_model = spans_ranks(_WHAT, model, known, ranks_of(group), given=given)
    keepers = {kinds.keeper(item.like) for item in tensors.values()}
    if set(holders.values()) == {ranks_of(group)} and not any(each and each.leaves_some_out for each in keepers):
        return None
    own = {key: holders.get(key) or (dist.get_rank(),) for key in items}
    with cast(Any, group).calling(_WHAT, "Call full_state_dict() on every rank."):
        everyone = group.all_gather_object({key: (own[key], first_keys[key]) for key in items})
    sources: dict[str, list[tuple[JobRanks, str]]] = defaultdict(list)
    for listing in everyone:
        for key, source in listing.items():
            sources[key].append(source)
    if partial := [key for key, each in sources.items() if len(each) < group.world_size]:
        if not isinstance(model, torch.nn.Module):
            raise _differing(model, partial)
        if not is_one_model:
            raise ArgumentError(
                f"Only some ranks hold {list_names(partial)}, and {_WHAT} cannot tell whether the ranks' modules are "
                "stages of one model. If they are, pass group=group. Otherwise pass the group of this model's ranks."
            )
    if differing := _compare(group, items, own, {key for key, each in sources.items() if len(dict(each)) > 1}):
        raise _differing(model, differing)
    return {key: each[0] for key, each in sources.items()}


def _compare(group: Group, items: dict[str, _Item], holders: dict[str, JobRanks], keys: set[str]) -> list[str]:
    """Those of the keys under which different holders have different bytes."""
    facts = {
        key: (holders[key], layout_of(value, name=key), value.dtype, digest(value))
        for key, (value, _) in items.items()
        if key in keys and isinstance(value, torch.Tensor)
    }
    pieces: dict[str, dict[JobRanks, dict[Any, Any]]] = defaultdict(lambda: defaultdict(dict))
    for listing in group.all_gather_object(facts):
        for key, (ranks, layout, *content) in listing.items():
            pieces[key][ranks].setdefault(layout, content)
    return [key for key, by_holders in pieces.items() if any(a != b for a, b in pairwise(by_holders.values()))]


def _differing(model: object, keys: list[str]) -> ArgumentError:
    remedy = "Checkpoints stores what each rank has."
    if isinstance(model, torch.nn.Module):
        remedy = (
            "Give each stage or expert the name that it has in the whole model, as with a ModuleDict. For separate "
            f"models, pass the group= of one. {remedy}"
        )
    return ArgumentError(
        f"The ranks hold different values of {list_names(keys)}, and one state dict has room for one. {remedy}"
    )


def _on_host(item: _Item, keeps: bool) -> Any:
    if not isinstance(item.value, torch.Tensor):
        return item.value
    whole = whole_of(item.value)
    if not keeps:
        return None
    # Always a copy, which further training does not change.
    return whole.detach().clone() if whole.is_cpu else whole.cpu().detach()

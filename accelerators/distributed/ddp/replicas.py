"""The rules and errors that the data-parallel wrappers share, so that they behave alike on every device."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable, Sequence
from typing import Any, cast

import torch
from torch.nn import Module, Parameter
from torch.nn.parallel.distributed import _find_tensors
from torch.utils import _pytree as pytree

from accelerators._ops.compile import uncompiled_name
from accelerators._ops.wrappers import SingleRank
from accelerators.errors import ArgumentError, CollectiveError, PlacementError
from accelerators.protocol import Group

_ALONE = (
    "A backward pass that reaches a wrapped model's parameters is averaged over the ranks, also through a submodule. "
    "To run one on one rank alone, put it inside model.no_sync()."
)


class ReplicaError(CollectiveError, RuntimeError):
    """The replicas would drift apart. Also a RuntimeError, which is what torch's DDP raises."""


class ReplicatedState:
    """The parameters and buffers that all ranks keep equal: a module's own, less those on DDP's opt-out list."""

    def __init__(self, module: Module) -> None:
        self._module = module
        opted_out = getattr(module, "_ddp_params_and_buffers_to_ignore", ())  # The user sets this, not torch.
        self._ignored = {uncompiled_name(name.removeprefix(".")) for name in opted_out}
        self._modules = [module]
        self.buffer_dicts = [module._buffers]
        self._members: list[object] = []  # Held, so that no other object gets one of their ids.
        self._member_ids: list[int] = []
        self.parameters: dict[str, Parameter] = {}
        self.names: dict[int, str] = {}
        self.find_new_parameters()
        if lazy := next((name for name, each in self.parameters.items() if torch.nn.parameter.is_lazy(each)), None):
            raise ArgumentError(f"The parameter {lazy} has no shape yet. Run a lazy module once before wrapping it.")

    def find_new_parameters(self) -> list[Parameter]:
        """Update `parameters`, and return those that the module has gained. Cheap where it has gained none."""
        if self._is_unchanged():
            return []
        known, modules = set(self._member_ids), list(self._module.modules())
        members = _members(modules)
        # torch.func.functional_call puts plain tensors in the parameters' place for the length of a call.
        if not any(id(each) not in known and isinstance(each, (Parameter, Module)) for each in members):
            return []
        self.parameters = self._not_ignored(self._module.named_parameters(remove_duplicate=False))
        self.buffer_dicts = [module._buffers for module in modules]
        self.names = {id(each): name for name, each in self.parameters.items()}
        self._modules, self._members, self._member_ids = modules, members, list(map(id, members))
        return [each for each in self.parameters.values() if id(each) not in known]

    def has_gained_any_of(self, parameters: Iterable[torch.Tensor]) -> bool:
        """Whether `find_new_parameters` would find one of these."""
        unknown = set(map(id, parameters)) - self.names.keys()
        if not unknown or self._is_unchanged():
            return False
        return not unknown.isdisjoint(map(id, self._module.parameters()))

    def _is_unchanged(self) -> bool:
        return list(map(id, _members(self._modules))) == self._member_ids

    def buffers(self) -> list[torch.Tensor]:
        """Looked up each time, since a forward pass may replace one."""
        return list(self._not_ignored(self._module.named_buffers(remove_duplicate=False)).values())

    def buffer_versions(self) -> list[tuple[int, int]]:
        """Changes when a layer in training mode updates a buffer of its state dict, as batch norm does."""
        buffers = [
            buffer
            for module in self._modules
            if module._buffers and module.training
            for name, buffer in module._buffers.items()
            if buffer is not None and name not in module._non_persistent_buffers_set and not buffer.is_inference()
        ]
        kept = set(map(id, self.buffers() if self._ignored else buffers))
        return [(id(each), each._version) for each in buffers if id(each) in kept]

    def has_own_parameters(self) -> bool:
        """Whether a parameter that trains has opted out, as an expert does that this rank holds alone."""
        return any(each.requires_grad and id(each) not in self.names for each in self._module.parameters())

    def ignored_names(self) -> set[str]:
        """Every name of the tensors that opt out. DDP spells those of the root module both with a dot and without."""
        named = [*self._module.named_parameters(remove_duplicate=False), *self._module.named_buffers("", True, False)]
        kept = {id(each) for each in self._not_ignored(named).values()}
        return {spelling for name, each in named if id(each) not in kept for spelling in (name, f".{name}")}

    def _not_ignored(self, named: Iterable[tuple[str, Any]]) -> dict[str, Any]:
        pairs, kept = list(named), {}
        skipped = {id(each) for name, each in pairs if self._ignored and uncompiled_name(name) in self._ignored}
        for name, each in pairs:
            if id(each) not in skipped:
                skipped.add(id(each))
                kept[name] = each
        return kept


def require_on_device(module: Module, device: torch.device) -> None:
    for name, parameter in module.named_parameters():
        if parameter.device.type != device.type:
            raise PlacementError(
                f"The parameter {name} is on {parameter.device}, not on {device}. "
                "Write device.data_parallel(device.to(module))."
            )


def layout_digest(tensors: Iterable[torch.Tensor]) -> bytes:
    """Eight bytes that differ between ranks whose tensors could not be sent to each other or averaged."""
    layout = [(each.shape, each.dtype, each.requires_grad, each.is_sparse or each.stride()) for each in tensors]
    return hashlib.blake2b(repr(layout).encode(), digest_size=8).digest()


def require_same_layout(digests: Sequence[object]) -> None:
    if odd := [rank for rank, digest in enumerate(digests) if digest != digests[0]]:
        raise ReplicaError(
            f"The parameters or buffers of rank {odd[0]} differ from rank 0's in number, shape, dtype, memory format "
            "or requires_grad. Build the same model on every rank, and freeze the same parameters."
        )


def unused_parameters_error(names: Sequence[str], rank: int) -> ReplicaError:
    which = f"{len(names)} parameters got no gradient on rank {rank}, first {names[0]!r}" if names else None
    return ReplicaError(
        f"{which or f'Some parameters got no gradient on rank {rank}'}, so the ranks may disagree on what to average. "
        "Freeze them, or pass find_unused_parameters=True."
    )


def differentiable_outputs(output: Any) -> list[torch.Tensor]:
    """The tensors through which a backward pass enters a forward pass with this result."""
    if isinstance(output, torch.Tensor):
        return [output] if output.grad_fn else []
    return [tensor for tensor in _find_tensors(pytree.tree_leaves(output)) if tensor.grad_fn]


def add_up_on_hosts(group: Group, numbers: torch.Tensor) -> list[Any]:
    with cast(Any, group).calling("data_parallel", _ALONE):
        return group.all_reduce(numbers).tolist()


def restore_as_single_rank(wrapper: Module, state: dict[str, Any]) -> None:
    """Finish unpickling a wrapper in a process that has no other ranks."""
    wrapper.__class__ = SingleRank
    wrapper.__setstate__({name: state[name] for name in vars(Module()) if name in state})


def _members(modules: list[Module]) -> list[object]:
    return [each for module in modules for held in (module._parameters, module._modules) for each in held.values()]

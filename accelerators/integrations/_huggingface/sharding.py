"""`shard=`: sharding a model in `prepare`, and what must then follow its parameters."""

from __future__ import annotations

import inspect
import weakref
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any, cast

import torch
from torch.utils.weak import WeakIdKeyDictionary

from accelerators import ArgumentError, Device, Group, ParallelModule, is_sharded, shard_like, unwrap

Shard = bool | Mapping[str, Any] | None

_successors = WeakIdKeyDictionary()
"""Each parameter that sharding has replaced, with a weak reference to its shard."""


def shard_options(group: Group, shard: Shard) -> dict[str, Any] | None:
    """The arguments for `Device.shard`, or None for no sharding. Raises now what would fail in `prepare`."""
    if shard is None or shard is False:
        return None
    known = [name for name in inspect.signature(Device.shard).parameters if name not in ("self", "module")]
    if shard is not True and not isinstance(shard, Mapping):
        raise ArgumentError(f"shard is {shard!r}, but must be True, False or a dict with any of {', '.join(known)}.")
    options = {} if shard is True else dict(shard)
    if unknown := [name for name in options if name not in known]:
        raise ArgumentError(f"shard has no option {unknown[0]!r}. It takes {', '.join(known)}.")
    if group.world_size > 1 and "shard" not in group.device.capabilities:
        group.device.shard(torch.nn.Module())  # It refuses, with the remedy for this device.
    if hasattr(mesh := options.get("mesh"), "size") and mesh.size() != group.world_size:  # type: ignore[union-attr]
        raise ArgumentError(
            "The mesh in shard= leaves out some ranks, but Accelerate's loaders give every rank other batches. "
            "Use a mesh of all ranks, or device.shard() and device.loader() without the adapter."
        )
    return options


class ShardedModel(ParallelModule):
    """A sharded model that also has its module's public attributes, such as `generate` and `config`."""

    def __init__(self, sharded: torch.nn.Module) -> None:
        super().__init__()
        self.module = unwrap(sharded)
        vars(self)["_sharded"] = sharded  # Not as a submodule, which would list each parameter twice.
        self.training = self.module.training

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return vars(self)["_sharded"](*args, **kwargs)

    def no_sync(self) -> AbstractContextManager[None]:
        return getattr(vars(self)["_sharded"], "no_sync", nullcontext)()

    def __getattr__(self, name: str) -> Any:
        if name == "module" or name.startswith("_"):
            return super().__getattr__(name)
        return getattr(self.module, name)


def shard(module: torch.nn.Module, device: Device, options: Mapping[str, Any]) -> ShardedModel:
    before = dict(module.named_parameters())
    if hasattr(type(module), "tie_weights") and all(each.is_meta for each in before.values()):
        cast(Any, module).tie_weights()  # Accelerate's init_empty_weights() leaves them untied.
    model = ShardedModel(device.shard(module, **options))
    for name, parameter in before.items():
        _successors[parameter] = weakref.ref(module.get_parameter(name))
    return model


def refuse_local_sgd(
    stock: Callable[..., None], self: Any, accelerator: Any, model: Any, local_sgd_steps: int, enabled: bool = True
) -> None:
    if enabled and accelerator.num_processes > 1 and is_sharded(model):
        raise ArgumentError(
            "LocalSGD averages the ranks' parameters, but in a sharded model those are different parts of it. "
            "Drop LocalSGD or shard=."
        )
    stock(self, accelerator, model, local_sgd_steps, enabled)


def follow_shards(optimizer: torch.optim.Optimizer) -> None:
    """Point an optimizer that was built before `shard` at the shards, and cut its state as they are cut."""
    taken: set[torch.Tensor] = set()
    for group in optimizer.param_groups:
        kept = []
        for index, old in enumerate(group["params"]):
            new = _successors[old]() if old in _successors else None
            if new is not None:
                state = optimizer.state.pop(old, None)
                if new in taken:  # Two parameters have been tied, and must not be updated twice.
                    continue
                taken.add(new)
                group["params"][index] = new
                if state:
                    optimizer.state[new] = cut_state(_with_values(state, group), new)
            kept.append(index)
        for key in group.keys() & {"params", "param_names"}:
            group[key][:] = [group[key][index] for index in kept]


def _with_values(state: dict[str, Any], group: Mapping[str, Any]) -> dict[str, Any]:
    """Adagrad fills its state when it is built, and on meta that has left no values."""
    start = group.get("initial_accumulator_value", 0)
    empty = {key: value for key, value in state.items() if torch.is_tensor(value) and value.is_meta}
    return state | {key: torch.full_like(each, start if each.dim() else 0, device="cpu") for key, each in empty.items()}


def cut_state(state: Mapping[str, Any], parameter: torch.Tensor) -> dict[str, Any]:
    """One parameter's whole optimizer state, as this rank holds it. Scalars such as `step` stay as they are."""
    return {
        key: shard_like(value, parameter) if torch.is_tensor(value) and value.dim() else value
        for key, value in state.items()
    }


def clip_norm(device: Device, parameters: list[torch.Tensor], max_norm: float, order: float) -> torch.Tensor:
    """torch's `clip_grad_norm_`, for any mixture of shards and whole parameters. The norm is a plain tensor."""
    if order == 2:
        return device.clip_grad_norm(torch.nn.ParameterList(parameters), max_norm)
    gradients = [parameter.grad for parameter in parameters if parameter.grad is not None]
    if not gradients:
        return torch.zeros((), device=device.torch_device)
    with torch.no_grad():
        # On every stack, the norm of a sharded gradient covers all its shards.
        norms = [torch.linalg.vector_norm(gradient, order) for gradient in gradients]
        whole = [getattr(norm, "full_tensor", norm.float)().float() for norm in norms]
        total: torch.Tensor = torch.linalg.vector_norm(torch.stack(whole), order)
        factor = (max_norm / (total + 1e-6)).clamp(max=1.0)
        for gradient in gradients:
            gradient.mul_(factor)
    return total

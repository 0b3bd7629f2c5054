"""`shard` in a world of one. Nothing is split, but float32 master weights are used as on several ranks."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from accelerators._compat import fsdp as private
from accelerators._ops.wrappers import SingleRank
from accelerators.distributed.fsdp.exchange import Exchange, Sharding, Waiting, sharding_of
from accelerators.distributed.fsdp.install import can_split, install
from accelerators.distributed.fsdp.plan import Plan
from accelerators.distributed.fsdp.precision import dtype_beside, writes
from accelerators.distributed.layout.boxes import Layout
from accelerators.distributed.layout.dtensors import is_dtensor
from accelerators.protocol import Device
from accelerators.protocol._parallel import ParallelModule


def single_rank(plan: Plan) -> ParallelModule:
    install(plan, _Casts(plan.device))
    return SingleRank(plan.module)


class _Master(nn.Parameter):
    """A whole parameter that is used in a narrower dtype, also where it is read outside its module's call."""

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Iterable[type], args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        def cast(value: Any) -> Any:
            sharding = sharding_of(value) if type(value) is cls else None
            return value.to(dtype_beside(args, value.dtype, sharding.dtype)) if sharding else value

        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        with private.plain_functions():
            # A frozen average keeps the module's dtype beside float32 master weights, and `lerp_` takes only one.
            if name == "lerp_" and args[1:]:
                args = args[0], args[1].to(args[0].dtype), *args[2:]
            elif name == "_foreach_lerp_" and args[1:]:
                args = args[0], [end.to(start.dtype) for start, end in zip(*args[:2], strict=True)], *args[2:]
            return func(*(args if name == "__set__" or writes(name, kwargs) else map(cast, args)), **kwargs)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        clone = super().__deepcopy__(memo)  # type: ignore[no-untyped-call]
        vars(clone).update(vars(self))
        return clone


private.allow_foreach(_Master)


@dataclass(frozen=True, eq=False)
class _Whole(Sharding):
    def wrap(self, local: Tensor) -> Tensor:
        return local

    def local_of(self, tensor: Tensor) -> Tensor:
        return tensor

    def parameter(self, local: Tensor, requires_grad: bool) -> nn.Parameter:
        parameter = _Master(local, requires_grad)
        vars(parameter)["_sharding"] = self
        return parameter


class _Casts(Exchange):
    """Gathering is only the cast."""

    def __init__(self, device: Device) -> None:
        super().__init__(device, None)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.device,)

    def plan(self, name: str, parameter: Tensor, dtype: torch.dtype | None) -> Sharding | None:
        # A frozen one in half precision needs a master weight once it is thawed.
        if can_split(parameter) and not is_dtensor(parameter) and (dtype or parameter.itemsize == 2):
            return _Whole(self, name, Layout.all_of(parameter.shape), dtype)
        return None

    def start_gather(self, shardings: Sequence[Sharding], parts: Sequence[Tensor], after: object) -> Waiting:
        return lambda: list(parts)

    def start_reduce(self, shardings: Sequence[Sharding], gradients: Sequence[Tensor | None]) -> Waiting:
        device = self.device.torch_device
        return lambda: [torch.empty(0, device=device) if each is None else each.float() for each in gradients]

    def average(self, tensor: Tensor) -> Tensor:
        return tensor

    def add_up(self, tensor: Tensor, holders: object) -> Tensor:
        return tensor

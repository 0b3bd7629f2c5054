"""Operations on shards that need no whole tensor: those that treat each element alone, and sums and norms.

Each function returns `NotImplemented` if its operands do not allow that.
"""

from __future__ import annotations

import functools
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, cast

import torch
from torch import Tensor

from accelerators.distributed.fsdp.calls import local_of
from accelerators.distributed.fsdp.exchange import Sharding, sharding_of
from accelerators.distributed.fsdp.precision import writes
from accelerators.distributed.layout.dtensors import is_dtensor

LIKE = frozenset({"empty_like", "zeros_like", "ones_like", "full_like"})
"""These read no values, so they have no gradient."""
_CONVERSIONS = {"to", "_to_copy", "cpu", "contiguous", "float", "double", "half", "bfloat16", "bool", "int", "long"}
_OPERATORS = {"__rsub__", "__rdiv__", "__rpow__", "__eq__", "__and__", "__or__", "__invert__"}
_UNTAGGED = LIKE | _CONVERSIONS | _OPERATORS | {"clone", "copy_", "fill_", "zero_", "isfinite", "square", "square_"}
_NOT_ALWAYS = {"equal", "frexp", "max", "min", "where_", "rrelu", "rrelu_"}
_UNSCALE = "_amp_foreach_non_finite_check_and_unscale_"


def on_parts(func: Any, name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    if _is_elementwise(name) and not (name == "where" and len(args) == 1):
        return _elementwise(func, name, args, kwargs)
    if name in ("sum", "norm", "linalg_vector_norm", "_foreach_norm"):
        return _total(name, args, kwargs)
    if name == _UNSCALE or name.startswith("_fused_") or _is_elementwise_for_each(name):
        return _for_each(func, name, args, kwargs)
    return NotImplemented


@functools.cache
def _is_elementwise(name: str) -> bool:
    if name in _UNTAGGED or name in _NOT_ALWAYS or name.startswith("__") or not hasattr(torch.ops.aten, name):
        return name in _UNTAGGED
    operator = getattr(torch.ops.aten, name)
    return any(torch.Tag.pointwise in getattr(operator, overload).tags for overload in operator.overloads())


def _is_elementwise_for_each(name: str) -> bool:
    single = name.removeprefix("_foreach_")
    return single != name and (_is_elementwise(single) or _is_elementwise(single.rstrip("_")))


def _parts(operands: Sequence[Any], target: object, name: str) -> tuple[Sharding | None, list[Any]] | None:
    """Each operand's part, if all are spread alike or are scalars. A whole one is cut only for a write to a shard."""
    tensors = [each for each in operands if isinstance(each, Tensor)]
    if (sharding := next(filter(None, map(sharding_of, tensors)), None)) is None:
        return None, list(operands)
    may_cut = isinstance(target, Tensor) and sharding.local_of(target) is not None
    if target is not None and not may_cut:
        return None
    parts = []
    for each in operands:
        if isinstance(each, Tensor):
            if (part := sharding.local_of(each)) is not None:
                # A frozen average keeps the module's dtype beside float32 master weights, and `lerp_` takes only one.
                each = part.to(cast(Tensor, target).dtype) if may_cut and "lerp" in name else part
            elif sharding_of(each) or is_dtensor(each) or (each.dim() and not may_cut):
                return None
            elif each.dim():
                each = sharding.cut(each.expand(sharding.layout.whole))
        parts.append(each)
    return sharding, parts


def _elementwise(func: Any, name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    operands = (*args, *kwargs.values())
    target = (operands[0] if kwargs.get("out") is None else kwargs["out"]) if writes(name, kwargs) else None
    sharding, parts = _parts(operands, target, name) or (None, [])
    if sharding is None:
        return NotImplemented
    result = func(*parts[: len(args)], **dict(zip(kwargs, parts[len(args) :], strict=True)))
    if target is not None:
        torch.autograd.graph.increment_version(target)
        return target
    if result is NotImplemented:
        return result
    return operands[0] if result is parts[0] else sharding.wrap(result)


def _for_each(func: Any, name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Optimizers' kernels take lists, in which the tensors at one index belong together."""
    in_place = name.endswith("_")
    lists = [at for at, each in enumerate(args) if isinstance(each, (list, tuple)) and each]
    together = zip(*(args[at] for at in lists), strict=True)
    columns = [_parts(each, each[0] if in_place else None, name) for each in together]
    if not columns or None in columns:
        return NotImplemented
    shardings, parts = zip(*cast("list[tuple[Any, Any]]", columns), strict=True)
    rows = dict(zip(lists, map(list, zip(*parts, strict=True)), strict=True))
    results = func(*(rows.get(at, each) for at, each in enumerate(args)), **kwargs)
    if name == _UNSCALE:  # GradScaler must skip the step on every rank or on none.
        for exchange, holders in dict.fromkeys((each.exchange, each.holders) for each in shardings if each):
            args[1].copy_(exchange.add_up(args[1], holders).clamp(max=1))
    if in_place:
        torch.autograd.graph.increment_version(args[0])
        return None if results is None else args[0]
    return tuple(each.wrap(result) if each else result for each, result in zip(shardings, results, strict=True))


def _total(name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """The sum or a norm of all elements, as a plain tensor."""
    given = {key: value for key, value in kwargs.items() if value is not None and value is not False}
    dtype, order = given.pop("dtype", None), given.pop("p", given.pop("ord", args[1] if args[1:] else 2))
    order = 2 if order in (None, "fro") else order
    if given or not 0 < len(args) <= (1 if name == "sum" else 2) or isinstance(order, str) or not 0 < order < math.inf:
        return NotImplemented
    tensors = args[0] if name == "_foreach_norm" else [args[0]]
    if not all(each.is_floating_point() and (sharding_of(each) or not is_dtensor(each)) for each in tensors):
        return NotImplemented
    totals, spread = [], defaultdict(list)
    for index, tensor in enumerate(tensors):
        sharding, wide = sharding_of(tensor), torch.promote_types(dtype or tensor.dtype, torch.float32)
        own = (sharding.without_padding(local_of(tensor)) if sharding else tensor).to(wide)
        totals.append(own.sum() if name == "sum" else torch.linalg.vector_norm(own, order) ** order)
        if sharding:
            sharding.exchange.agreement.note(name, [sharding.name])
            spread[sharding.exchange, sharding.holders].append(index)
    for (exchange, holders), indices in spread.items():
        own = torch.stack([totals[index] for index in indices])
        added = exchange.add_up(own.to(exchange.device.torch_device), holders).to(own.device)
        for index, total in zip(indices, added, strict=True):
            totals[index] = total
    results = tuple(
        (total if name == "sum" else total ** (1 / order)).to(dtype or tensor.dtype, copy=True)
        for total, tensor in zip(totals, tensors, strict=True)
    )
    return results if name == "_foreach_norm" else results[0]

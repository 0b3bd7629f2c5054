"""Kernels that suit any operator."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.utils._pytree import tree_map_only


class Stock(NamedTuple):
    """The kernel that is being replaced. Call it with the operator's arguments."""

    operator: Any
    kernel: Callable[..., Any]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.kernel(*args, **kwargs)


def on_host(stock: Stock, /, *args: Any, **kwargs: Any) -> Any:
    """Run the CPU's kernel, as torch_xla does for an operator that it lacks. This reads the arguments on the host."""
    host_args, host_kwargs = tree_map_only(torch.Tensor, torch.Tensor.cpu, (args, kwargs))
    result = stock.operator(*host_args, **host_kwargs)
    if stock.operator._schema.is_mutable:
        return args[0].copy_(result)
    return tree_map_only(torch.Tensor, lambda tensor: tensor.to(args[0].device), result)


def on_host_if(condition: Callable[..., bool]) -> Callable[..., Any]:
    """A kernel for arguments too rare to deserve one on the device. `condition` gets the positional ones."""

    def kernel(stock: Stock, /, *args: Any, **kwargs: Any) -> Any:
        return on_host(stock, *args, **kwargs) if condition(*args) else stock(*args, **kwargs)

    return kernel


def has_empty(*args: Any) -> bool:
    return any(isinstance(each, torch.Tensor) and not each.numel() for each in args)


def scalar_on_host(stock: Stock, /, *args: Any, **kwargs: Any) -> Any:
    if args[0].dim():
        return stock(*args, **kwargs)
    schema = stock.operator._schema.arguments
    given = dict(zip((each.name for each in schema), args, strict=False)) | kwargs
    dim = next(given.get("dim", each.default_value) for each in schema if each.name == "dim")
    return stock(*args, **kwargs) if dim in (None, []) else on_host(stock, *args, **kwargs)


def torchs_own(stock: Stock, /, *args: Any, **kwargs: Any) -> Any:
    """Run the kernel that torch has for all devices."""
    keys = (torch.DispatchKey.CompositeExplicitAutograd, torch.DispatchKey.CompositeExplicitAutogradNonFunctional)
    return stock.operator._op_dk(next(filter(stock.operator.has_kernel_for_dispatch_key, keys)), *args, **kwargs)


def in_place(operator: Any, values: torch.Tensor, /, *args: Any, **kwargs: Any) -> torch.Tensor:
    """An in-place form, by way of the plain operator."""
    return values.copy_(operator(values, *args, **kwargs))


def into_out(operator: Any, variant: Any, /, *args: Any, **kwargs: Any) -> Any:
    """An `out=` variant, by way of the plain operator."""
    outputs = [kwargs.pop(each.name) for each in variant._schema.arguments if each.is_out]
    results = operator(*args, **kwargs)
    for output, result in zip(outputs, results if len(outputs) > 1 else [results], strict=True):
        torch.ops.aten._copy_from_and_resize(result, output)
    return tuple(outputs) if len(outputs) > 1 else outputs[0]

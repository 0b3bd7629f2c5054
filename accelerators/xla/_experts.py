"""The operators that a mixture of experts needs, with fixed shapes and no read on the host.

torch_xla sends `histc` to the CPU, which refuses integers. torch's generic `_grouped_mm` reads how many tokens each
expert got, so every step would compile new graphs, and each rank different ones.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from accelerators.errors import UnsupportedError

_INDEXED = (
    *("index_copy.default", "index_copy_.default", "index_add.default", "index_add_.default"),
    *("index_fill.int_Scalar", "index_fill_.int_Scalar", "index_fill.int_Tensor", "index_fill_.int_Tensor"),
)


@functools.cache
def register_expert_operators() -> Any:
    """They last as long as the returned library, which the cache keeps alive. A vendor's own kernel is kept."""
    library: Any = torch.library.Library("aten", "IMPL")
    kernels: dict[str, Callable[..., Tensor]] = {"histc": _histc, "_grouped_mm": _grouped_mm}
    for name, kernel in kernels.items():
        if hasattr(torch.ops.aten, name) and not torch._C._dispatch_has_kernel_for_dispatch_key(f"aten::{name}", "XLA"):
            # Registered above autograd too, which then differentiates the operators inside.
            for key in ("XLA", "AutogradXLA"):
                library.impl(name, kernel, key)
    for name in _INDEXED:
        kernel = functools.partial(_with_plain_index, operator.attrgetter(name)(torch.ops.aten))
        library.impl(name.removesuffix(".default"), kernel, "AutogradXLA")
    return library


def _with_plain_index(overload: Any, target: Tensor, dim: int, index: Tensor, *args: Any, **kwargs: Any) -> Any:
    """torch_xla aborts the process if the index is one of several outputs of an operator, such as `sort`."""
    # torch's own autograd kernel, which this one hides. It goes on to the backend of its arguments.
    return overload._op_dk(torch.DispatchKey.Autograd, target, dim, index + 0, *args, **kwargs)


def _histc(values: Tensor, bins: int = 100, min: float = 0, max: float = 0) -> Tensor:
    if values.is_floating_point() or bins < 1 or not min < max:
        host = values.detach().cpu()
        return torch.histc(host if host.is_floating_point() else host.double(), bins, min, max).to(values)
    # The least integer of each bin. The last bin includes its upper end.
    starts = [math.ceil(min + index * (max - min) / bins) for index in range(bins)]
    bounds = (starts, [*starts[1:], math.floor(max) + 1])
    lower, upper = (torch.tensor(each, device="cpu").to(values.device) for each in bounds)
    column = values.reshape(-1, 1)
    return ((column >= lower) & (column < upper)).sum(0).to(values.dtype)


def _grouped_mm(
    left: Tensor, right: Tensor, offs: Tensor | None = None, bias: Tensor | None = None, out_dtype: Any = None
) -> Tensor:
    """Every group multiplies the whole of the 2-d operands, and a mask picks its part."""
    if bias is not None:
        raise UnsupportedError("grouped_mm takes no bias on XLA. Add it to the result.")
    dtype = out_dtype or left.dtype
    if offs is None:
        return torch.bmm(left, right).to(dtype)
    if left.dim() == 3:
        return _grouped_mm(right.mT, left.mT, offs, None, dtype).mT
    positions = torch.arange(len(left) if right.dim() == 3 else len(right), device=left.device)
    groups = (positions.unsqueeze(1) >= offs).sum(1, keepdim=True)
    if right.dim() == 2:
        return torch.stack([left @ torch.where(groups == index, right, 0) for index in range(len(offs))]).to(dtype)
    result = left.new_zeros(len(left), right.shape[2], dtype=dtype)
    for index, matrix in enumerate(right.unbind()):
        result = torch.where(groups == index, (left @ matrix).to(dtype), result)
    return result

"""Reading pending tensors on the host, where torch_xla can run another graph than theirs.

Its cache knows a graph by its operators and shapes, but not by which of two inputs of one shape an operator takes. So
after clipping, `a.grad * scale` and `b.grad * scale` are one graph to it, and reading the second gives the first.
"""

from __future__ import annotations

import hashlib
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
import torch_xla
from torch import Tensor

from accelerators.xla._operators.generic import Stock

_wirings: defaultdict[bytes, list[bytes]] = defaultdict(list)
"""For each key of torch_xla's cache, the graphs that have had it."""


def to_cpu(stock: Stock, operands: Sequence[Any]) -> Any:
    """What `item()` calls, and every operator that falls back to the CPU."""
    on_device = [each for each in operands if isinstance(each, Tensor) and each.device.type == "xla"]
    tensors = [_as_tensor(each, on_device) for each in operands]
    if (values := read_if_mistaken(on_device)) is None:
        return stock(tensors)
    read = dict(zip(map(id, on_device), values, strict=True))
    return [read.get(id(each), each) for each in tensors]


def _as_tensor(operand: Any, beside: list[Tensor]) -> Any:
    """A number, as in `x.copysign(-1.0)`, arrives as one but must go back as a tensor that promotes alike."""
    if not isinstance(operand, (int, float, complex)):
        return operand
    return torch.tensor(operand, dtype=torch.result_type(beside[0], operand) if beside else None, device="cpu")


def read_if_mistaken(tensors: list[Tensor]) -> list[Tensor] | None:
    """Their values, if the cache would take their graph for an earlier one. None if the usual read is right."""
    bindings = torch_xla._XLAC
    if not any(bindings._check_tensor_need_materialization(tensors)):
        return None
    known = _wirings[bindings._get_graph_hash(tensors)]
    if (wiring := hashlib.blake2b(bindings._get_xla_tensors_text(tensors).encode()).digest()) not in known:
        known.append(wiring)
    if not (number := known.index(wiring)):
        return None
    # One more output, of a size of its own, gives the graph a key of its own.
    values: list[Tensor] = bindings._xla_get_cpu_tensors([*tensors, torch.zeros(number, device=tensors[0].device)])
    return values[:-1]

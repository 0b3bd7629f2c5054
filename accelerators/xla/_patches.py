"""Parts of torch's Python side that go wrong with XLA tensors, and their replacements for the whole process."""

from __future__ import annotations

import functools
from typing import Any

import torch
import torch_xla
from torch import Tensor, nn
from torch.nn.modules import rnn

from accelerators._ops.module_move import take_over
from accelerators.distributed.layout.shards import is_sharded
from accelerators.xla._settings import functionalizes


@functools.cache
def patch_torch() -> None:
    _run_inference_mode_as_no_grad()
    _keep_parameters_when_modules_move()
    _let_gru_take_any_input()
    for name in ("contiguous", "reshape", "flatten"):
        setattr(Tensor, name, _copying_where_torch_does(getattr(Tensor, name)))
    if not functionalizes():
        _rebind_when_data_is_assigned()


def _run_inference_mode_as_no_grad() -> None:
    """In that mode torch_xla cannot take a view of a weight, so even a linear layer fails."""
    stock = torch.inference_mode.__enter__

    @functools.wraps(stock)
    def enter(self: Any) -> None:
        if self.mode:
            self._inference_mode_context = torch.no_grad()
            self._inference_mode_context.__enter__()
        else:
            stock(self)

    torch.inference_mode.__enter__ = enter  # type: ignore[method-assign]


def _keep_parameters_when_modules_move() -> None:
    """New parameters would be untied, and after `model.cpu()` and back the optimizer would train the old ones."""
    stock: Any = nn.Module._apply

    @functools.wraps(stock)
    def apply(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        before = dict(self._parameters)
        result = stock(self, *args, **kwargs)
        kept = set()
        for name, old in before.items():
            new = self._parameters.get(name)
            if type(old) is type(new) is nn.Parameter and new is not old:
                kinds = {old.device.type, new.device.type}
                if id(old) not in kept and "xla" in kinds and "meta" not in kinds:
                    take_over(old, new)
                    kept.add(id(old))
                if id(old) in kept:
                    self._parameters[name] = old
        return result

    nn.Module._apply = apply  # type: ignore[method-assign]


def _let_gru_take_any_input() -> None:
    """Importing torch_xla replaces `nn.GRU` with a class that takes neither CPU tensors nor packed sequences."""
    scanning: Any = nn.GRU
    if scanning is rnn.GRU:
        return
    stock = scanning.forward

    @functools.wraps(stock)
    def forward(self: Any, input: Any, hx: Any = None) -> Any:
        can_scan = isinstance(input, Tensor) and input.device.type == "xla" and input.dim() == 3
        return (stock if can_scan else rnn.GRU.forward)(self, input, hx)

    scanning.forward = forward


def _copying_where_torch_does(stock: Any) -> Any:
    """To torch every XLA tensor is contiguous, so a write to `x.t().contiguous()` would change `x`."""

    @functools.wraps(stock)
    def method(self: Tensor, /, *args: Any, **kwargs: Any) -> Any:
        result = stock(self, *args, **kwargs)
        if type(self) is not Tensor or self.device.type != "xla" or (base := self._base) is None:
            return result
        outline = torch.empty(base.shape, dtype=base.dtype, device="meta")
        try:
            strided = self._view_func_unsafe(outline)
        except RuntimeError:  # Its views include one that only a tensor without strides allows.
            return result
        is_copy = strided.shape == self.shape and stock(strided, *args, **kwargs)._base is not outline
        return result.clone() if is_copy else result

    return method


def _rebind_when_data_is_assigned() -> None:
    """torch_xla copies into the old storage, so that `old = p.data; p.data = new; p.data = old` would lose `old`."""
    stock: Any = Tensor.data

    def assign(self: Tensor, value: Any) -> None:
        pair = self, value
        if all(isinstance(each, Tensor) and each.device.type == "xla" and not is_sharded(each) for each in pair):
            torch_xla._XLAC._replace_xla_tensor(self, value.detach().clone())
            stock.__set__(self, value)  # For the dtype, and torch's checks.
            torch_xla._XLAC._replace_xla_tensor(self, value)
        else:
            stock.__set__(self, value)

    Tensor.data = property(stock.__get__, assign)  # type: ignore[assignment]

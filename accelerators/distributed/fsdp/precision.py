"""Gathered parameters, and using them in another dtype than their inputs have."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor

from accelerators._compat import fsdp as private
from accelerators.distributed.fsdp.saved import SOURCE

ASSIGNED = "_accelerators_assigned"
"""The attribute that marks a gathered parameter whose `.data` has been replaced."""

_NORMS = frozenset({"batch_norm", "group_norm", "instance_norm", "layer_norm", "rms_norm"})
_CONVOLUTIONS = (f"conv{kind}{size}d" for kind in ("", "_transpose") for size in (1, 2, 3))
_PRODUCTS = frozenset({"linear", "bilinear", "matmul", "addmm", "mv", "dot", *_CONVOLUTIONS})


class Gathered(Tensor):
    """What a module finds in place of a parameter while it runs.

    A write through `.data` advances its version as any other write does, so that the shard can be given the change.
    """

    __torch_function__ = private.no_torch_function

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        # As on a parameter, the old values stay with those who hold them. So autograd must save the new ones itself.
        with private.plain_functions():
            cast(Any, Tensor.data).__set__(self, value.detach().to(self.dtype))
        vars(self).pop(SOURCE, None)
        vars(self)[ASSIGNED] = True


class Cast(Gathered):
    """One whose dtype is not that of the shard or of the inputs, which reach the model as they are.

    Most operations promote mixed dtypes. Here the others are given one, as autocast does not on every device.
    """

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Iterable[type], args: tuple[Any, ...] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        if not all(issubclass(cls, kind) for kind in types):
            return NotImplemented
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        with private.plain_functions():
            if name not in _NORMS and name not in _PRODUCTS:
                return func(*args, **kwargs)
            floats = [each for each in (*args, *kwargs.values()) if _is_float(each)]
            if all(each.dtype is floats[0].dtype for each in floats):
                return func(*args, **kwargs)
            if name in _PRODUCTS:
                return _call_in(next(each.dtype for each in floats if isinstance(each, cls)), func, args, kwargs)
            # Running statistics are updated in place, so they decide.
            statistics = args[1] if func is F.batch_norm else kwargs.get("running_mean")
            dtype = torch.float32 if statistics is None else statistics.dtype
            return _call_in(dtype, func, args, kwargs).to(floats[0].dtype)


def dtype_beside(operands: Iterable[object], stored: torch.dtype, used: torch.dtype | None) -> torch.dtype:
    """In which to read a weight outside its module's call: as it is stored, unless it meets the model's activations."""
    meets = used is not None and any(_is_float(each) and each.dtype is used and each.dim() for each in operands)  # type: ignore[attr-defined]
    return used if used and meets else stored


def writes(name: str, kwargs: Mapping[str, Any]) -> bool:
    """Whether the function of this name changes one of its operands."""
    in_place = name == "__setitem__" or (name.endswith("_") and not name.endswith("__"))
    return in_place or kwargs.get("out") is not None


def _is_float(value: object) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point()


def _call_in(dtype: torch.dtype, func: Callable[..., Any], args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Any:
    def convert(value: Any) -> Any:
        return value.to(dtype) if _is_float(value) else value

    return func(*map(convert, args), **{key: convert(value) for key, value in kwargs.items()})

"""An `Accelerator`'s collectives on our group. Its own hand any dtype to the backend, which may round or refuse it."""

from __future__ import annotations

from typing import Any, cast

import torch
from accelerate import Accelerator
from accelerate.utils import recursively_apply

from accelerators import ArgumentError
from accelerators.integrations._huggingface.state import current_group


class ExactCollectives(Accelerator):  # type: ignore[misc]
    def gather(self, tensor: Any) -> Any:
        return current_group().all_gather(tensor) if self.num_processes > 1 else tensor

    def gather_for_metrics(self, input_data: Any, use_gather_object: bool = False) -> Any:
        if self.num_processes == 1 or (not use_gather_object and _holds_only_tensors(input_data)):
            return super().gather_for_metrics(input_data, use_gather_object)
        items = [item for part in current_group().all_gather_object(input_data) for item in part]
        padded = self.gradient_state.end_of_dataloader and self.gradient_state.remainder > 0
        return items[: self.gradient_state.remainder] if padded else items

    def reduce(self, tensor: Any, reduction: str = "sum", scale: float = 1.0) -> Any:
        if reduction not in ("sum", "mean", "min", "max", "none"):
            raise ArgumentError(f"reduce() has no reduction {reduction!r}. Use sum, mean, min, max or none.")
        if reduction == "none" or self.num_processes == 1:
            result = recursively_apply(torch.clone, tensor)
        else:
            result = current_group().all_reduce(tensor, cast(Any, reduction))
        return result if scale == 1 else recursively_apply(lambda each: each * scale, result)

    def pad_across_processes(self, tensor: Any, dim: int = 0, pad_index: int = 0, pad_first: bool = False) -> Any:
        def pad(each: torch.Tensor) -> torch.Tensor:
            if each.is_nested or not -each.ndim <= dim < each.ndim:
                return each
            shape = list(each.shape)
            # A Python number travels between the hosts, so a lazy device need not run its graph for it.
            shape[dim] = current_group().all_reduce(shape[dim], "max") - shape[dim]
            if shape[dim] == 0:
                return each
            padding = each.new_full(shape, pad_index)
            return torch.cat([padding, each] if pad_first else [each, padding], dim)

        return recursively_apply(pad, tensor, error_on_other_type=True) if self.num_processes > 1 else tensor


def _holds_only_tensors(data: Any) -> bool:
    try:
        recursively_apply(lambda each: each, data, error_on_other_type=True)
    except TypeError:
        return False
    return True

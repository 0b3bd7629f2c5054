"""Refusing an optimizer that hands a shard's memory to kernels of its own, past torch's operators."""

from __future__ import annotations

from torch.optim import Optimizer

from accelerators._utils.parameters import parameters_of
from accelerators.distributed.layout.shards import is_sharded
from accelerators.errors import ArgumentError

_PACKAGES = {"apex", "deepspeed", "torchao"}
_PACKAGES_ON_GPUS = {"optimi"}


def check_kernels(optimizer: Optimizer) -> None:
    packages = {cls.__module__.partition(".")[0] for cls in type(optimizer).__mro__} & (_PACKAGES | _PACKAGES_ON_GPUS)
    for package in packages:
        for parameter in filter(is_sharded, parameters_of(optimizer)):
            if package in _PACKAGES or parameter.is_cuda or parameter.is_xpu:
                raise ArgumentError(
                    f"{package}'s {type(optimizer).__name__} has kernels of its own, which may take this rank's part "
                    "of a sharded weight for the whole. Use one of torch.optim, whose state is sharded too, or train "
                    "with data_parallel."
                )

"""The wrapper for a world of one, and taking any wrapper off."""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from accelerators._ops.compile import uncompiled
from accelerators.protocol._parallel import ParallelModule


class SingleRank(ParallelModule):
    """DDP's interface and state-dict keys for a world of one, where there is nothing to average."""

    def __init__(self, module: torch.nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.module(*args, **kwargs)

    def no_sync(self) -> AbstractContextManager[None]:
        return nullcontext()


def unwrap(model: torch.nn.Module) -> torch.nn.Module:
    """The bare module inside what `data_parallel`, `shard` and `compile` returned, in any order."""
    model = uncompiled(model)
    while isinstance(model, (ParallelModule, DistributedDataParallel)):
        model = uncompiled(model.module)
    return model

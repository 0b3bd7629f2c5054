"""The wrapper for a world of one, and taking any wrapper off."""

from __future__ import annotations

import sys
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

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
    # Nothing is compiled before torch has imported its compiler, which takes seconds.
    compiled = getattr(sys.modules.get("torch._dynamo.eval_frame"), "OptimizedModule", ())
    while True:
        if isinstance(model, compiled):
            model = model.get_submodule("_orig_mod")
        elif isinstance(model, (ParallelModule, DistributedDataParallel)):
            model = model.module
        else:
            return model

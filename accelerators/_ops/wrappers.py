"""The wrapper for a world of one, and taking any wrapper off."""

from __future__ import annotations

import warnings
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from accelerators._ops.compile import uncompiled
from accelerators._runtime.state import default_group_exists
from accelerators.launchers._detect import get_ranks
from accelerators.protocol._parallel import ParallelModule


class SingleRank(ParallelModule):
    """DDP's interface and state-dict keys for a world of one, where there is nothing to average."""

    require_backward_grad_sync = True

    def __init__(self, module: torch.nn.Module) -> None:
        super().__init__()
        self.module = module

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        if (torch.distributed.get_world_size() if default_group_exists() else get_ranks().world_size) > 1:
            warnings.warn(
                "This wrapper was saved or loaded without a process group, so it averages no gradients over this job's "
                "ranks. To train it, write device.data_parallel(unwrap(model)).",
                stacklevel=2,
            )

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

"""`ParallelModule`: what `data_parallel` and `shard` return. Unlike the rest of the protocol, this imports torch."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager

import torch

Blocks = type | tuple[type, ...] | Callable[[torch.nn.Module], bool]


class ParallelModule(torch.nn.Module):
    """A module whose `backward()` averages gradients over the ranks. Every wrapper of this library is an instance."""

    module: torch.nn.Module
    """The module that was wrapped."""

    def no_sync(self) -> AbstractContextManager[None]:
        """Accumulate gradients locally; run both passes inside. The first step outside averages the whole sum."""
        raise NotImplementedError

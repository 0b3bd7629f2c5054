"""Telling the loops that are under way when an optimizer steps. This is how a loader knows that its batches train."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable
from typing import Any, cast

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook


class _OptimizerSteps:
    def __init__(self) -> None:
        self.count = 0
        self.listeners: list[Callable[[torch.optim.Optimizer], None]] = []
        self.latest_loop: object = None
        """Identifies the loop, of any loader, that has delivered the latest batch."""
        self.loops_begun = 0
        # One hook for the life of the process: a compiled optimizer would compile again whenever the hooks change.
        handle = register_optimizer_step_pre_hook(self._before_step)
        # Before a wrapper's, which can only say that nobody has averaged the gradients.
        cast("OrderedDict[int, Any]", handle.hooks_dict_ref()).move_to_end(handle.id, last=False)

    def _before_step(self, optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> None:
        if not torch.compiler.is_compiling():
            for listener in self.listeners[:]:
                listener(optimizer)
            self.count += 1


optimizer_steps = _OptimizerSteps()

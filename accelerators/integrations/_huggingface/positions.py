"""Where a prepared loader stands, so that a resumed run goes on with the next batch, in the same order."""

from __future__ import annotations

import warnings
from typing import Any

import torch
from torch.utils.data import BatchSampler

from accelerators.integrations._huggingface.state import current_group

# Ours, in the state dict of torchdata's loader.
_KEY = "accelerators"


class Position:
    """The epoch, its shuffle, and the steps that the loop has received of it.

    torchdata's state alone is not enough. It lacks the shuffle, and counts batches that depend on the world size.

    Args:
        base: The `DataLoader` or `StatefulDataLoader` inside the prepared loader.
        rows: The samples of one step, over all ranks.
    """

    def __init__(self, base: Any, rows: int) -> None:
        self._base, self._rows = base, rows
        self._stateful = hasattr(base, "state_dict")
        self._reached: dict[str, Any] | None = None
        self._inner: dict[str, Any] = {}
        self._is_pending = False

    def state_dict(self, epoch: int) -> dict[str, Any]:
        return {**self._inner, _KEY: self._reached or self._start_of(epoch)}

    def load_state_dict(self, state: dict[str, Any], epoch: int) -> int:
        """Returns the epoch that the next loop runs. A state that Accelerate itself wrote has only torchdata's part."""
        saved = state.get(_KEY) or self._start_of(epoch)
        if saved["shuffle"] is not None and (generator := self._generator()):
            generator.set_state(saved["shuffle"].cpu())
        self._inner = {key: value for key, value in state.items() if key != _KEY}
        steps, repeated = divmod(saved["steps"] * saved["rows"], self._rows)
        if (saved["world_size"], saved["rows"]) != (current_group().world_size, self._rows):
            self._inner = {}
            if repeated and self._stateful:
                warnings.warn(
                    f"The loader was saved with {saved['rows']} samples in a step and now has {self._rows}, so "
                    f"{repeated} samples of this epoch come a second time.",
                    stacklevel=3,
                )
        self._reached = self._start_of(saved["epoch"]) | {"steps": steps}
        self._is_pending = self._stateful
        return int(saved["epoch"])

    def begin(self, epoch: int, skipped: int | None) -> tuple[int, int]:
        """Start a loop, from a loaded state unless the caller has `skipped` steps by itself.

        Returns:
            The steps that lie behind, and how many of those the caller must still read and drop.
        """
        resumes, self._is_pending = self._is_pending and skipped is None, False
        steps = self._reached["steps"] if resumes and self._reached else skipped or 0
        if not resumes:
            self._inner = {}
        elif self._inner:
            self._base.load_state_dict(self._inner)
        self._reached = self._start_of(epoch) | {"steps": steps}
        return steps, steps if resumes and not self._inner else 0

    def advance(self, steps: int, inner: dict[str, Any]) -> None:
        """`inner` is torchdata's state just after that step was read."""
        self._reached, self._inner = (self._reached or {}) | {"steps": steps}, inner

    def finish(self, next_epoch: int, inner: dict[str, Any]) -> None:
        self._reached = self._start_of(next_epoch)
        # A data set may count its own epochs. Otherwise torchdata would only replay this one, and use up the shuffle.
        self._inner = inner if hasattr(self._base.dataset, "state_dict") and self._generator() is None else {}

    def _start_of(self, epoch: int) -> dict[str, Any]:
        generator = self._generator()
        layout = {"world_size": current_group().world_size, "rows": self._rows}
        return layout | {"epoch": epoch, "steps": 0, "shuffle": generator.get_state() if generator else None}

    def _generator(self) -> torch.Generator | None:
        found = (getattr(owner, "generator", None) for owner in (sampler_of(self._base), self._base.dataset))
        return next((each for each in found if isinstance(each, torch.Generator)), None)


def sampler_of(loader: Any) -> Any:
    """The user's sampler, inside the batch samplers that Accelerate has put around it."""
    batches = loader.sampler if isinstance(loader.sampler, BatchSampler) else loader.batch_sampler
    while hasattr(batches, "batch_sampler"):
        batches = batches.batch_sampler
    return loader.sampler if batches is None else getattr(batches, "sampler", batches)

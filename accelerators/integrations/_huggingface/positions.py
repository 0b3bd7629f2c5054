"""Where a prepared loader stands, so that a resumed run goes on with the next sample, in the same order."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import torch

from accelerators import CheckpointError
from accelerators.integrations._huggingface.order import RANDOM_SAMPLERS, GlobalShuffle, sampler_of, without_samples
from accelerators.integrations._huggingface.state import current_group

# Ours, in the state dict of torchdata's loader.
_KEY = "accelerators"


class Position:
    """The epoch, its shuffle, and the steps that the loop has received of it.

    torchdata's state alone is not enough. It lacks the shuffle, and counts batches that depend on the world size.

    Args:
        base: The `DataLoader` or `StatefulDataLoader` inside the prepared loader.
        rows: The samples of one step, over all ranks.
        reads_all: Whether `base` reads the samples of all ranks.
    """

    # As class attributes, for loaders that were pickled without them.
    reads_all = False
    offset = 0
    """The samples before this epoch's first step. After a resume with other sizes, they are less than a step."""
    _is_loaded = False

    def __init__(self, base: Any, rows: int, reads_all: bool = False) -> None:
        self._base, self._rows, self.reads_all = base, rows, reads_all
        self._stateful = hasattr(base, "state_dict")
        self._reached: dict[str, Any] | None = None
        self._inner: dict[str, Any] = {}
        self._is_pending = False

    @property
    def is_between_epochs(self) -> bool:
        return not (self._reached and self._reached["steps"])

    @property
    def draws_globally(self) -> bool:
        """Whether this epoch's order may have come from torch's global generator, which only a state can repeat."""
        return bool(self._reached and self._reached.get("global") is not None and self._generator() is None)

    def state_dict(self, epoch: int) -> dict[str, Any]:
        return {**self._inner, _KEY: (self._reached or self._start_of(epoch)) | {"offset": self.offset}}

    def load_state_dict(self, state: dict[str, Any], epoch: int) -> int:
        """Returns the epoch that the next loop runs. A state that Accelerate itself wrote has only torchdata's part."""
        saved = state.get(_KEY) or self._start_of(epoch)
        steps, offset = divmod(saved["steps"] * saved["rows"] + saved.get("offset", 0), self._rows)
        offset = offset if self._stateful else 0
        if offset and self._without(offset) is None:
            raise CheckpointError(
                f"The loader was saved with {saved['rows']} samples in a step and now has {self._rows}, so the next "
                "sample lies within a step. Its sampler or its workers do not allow starting there. Keep the product "
                "of batch size and ranks, or resume from the end of an epoch."
            )
        if saved["shuffle"] is not None:
            if type(sampler := sampler_of(self._base)) in RANDOM_SAMPLERS and sampler.generator is None:
                sampler.generator = torch.Generator()  # Accelerate gave it one in the saved job, of several ranks.
            if generator := self._generator():
                generator.set_state(saved["shuffle"].cpu())
        self._inner = {key: value for key, value in state.items() if key != _KEY}
        if offset or (saved["world_size"], saved["rows"]) != (current_group().world_size, self._rows):
            self._inner = {}
        self._reached = self._start_of(saved["epoch"]) | {"steps": steps, "global": saved.get("global")}
        self._is_pending, self.offset = self._stateful, offset
        self._is_loaded = bool(saved["steps"] or offset)
        return int(saved["epoch"])

    @contextmanager
    def starting(self, epoch: int, skipped: int | None) -> Iterator[tuple[int, int]]:
        """Start a loop, from a loaded state unless the caller has `skipped` steps. Read its first batch in the block.

        Yields:
            The steps that lie behind, and how many of those the caller must still read and drop.
        """
        loaded = (self._reached or {}) if self._is_loaded else {}
        resumes, self._is_pending, self._is_loaded = self._is_pending and skipped is None, False, False
        steps = self._reached["steps"] if resumes and self._reached else skipped or 0
        if not resumes:
            self._inner, self.offset = {}, 0
        elif self._inner:
            self._base.load_state_dict(self._inner)
        self._reached = self._start_of(epoch) | {"steps": steps}
        shuffle = GlobalShuffle(self._base, loaded.get("global"))
        with ExitStack() as stack:
            if loaded:  # Starting a loader draws seeds, which an unbroken run drew long ago.
                stack.callback(torch.set_rng_state, torch.get_rng_state())
            if self.offset and (shortened := self._without(self.offset)):
                stack.enter_context(shortened)
            if not self._stateful and (shuffle.state is not None or self._generator() is None):
                stack.enter_context(shuffle.starting())
            yield steps, steps if resumes and not self._inner else 0
        self._reached["global"] = shuffle.state

    def advance(self, steps: int, inner: dict[str, Any]) -> None:
        """`inner` is torchdata's state just after that step was read."""
        self._reached, self._inner = (self._reached or {}) | {"steps": steps}, {} if self.offset else inner

    def finish(self, next_epoch: int, inner: dict[str, Any]) -> None:
        self._reached, self.offset = self._start_of(next_epoch), 0
        # A data set may count its own epochs. Otherwise torchdata would only replay this one, and use up the shuffle.
        self._inner = inner if hasattr(self._base.dataset, "state_dict") and self._generator() is None else {}

    def _without(self, samples: int) -> AbstractContextManager[None] | None:
        return without_samples(self._base, samples, reads_all=self.reads_all)

    def _start_of(self, epoch: int) -> dict[str, Any]:
        generator = self._generator()
        layout = {"world_size": current_group().world_size, "rows": self._rows}
        return layout | {"epoch": epoch, "steps": 0, "shuffle": generator.get_state() if generator else None}

    def _generator(self) -> torch.Generator | None:
        found = (getattr(owner, "generator", None) for owner in (sampler_of(self._base), self._base.dataset))
        return next((each for each in found if isinstance(each, torch.Generator)), None)

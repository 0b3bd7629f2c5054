"""Resuming at the next sample.

`Trainer` derives its place in the data from the number of steps, as if the batch size, the accumulation and the number
of ranks had never changed.
"""

from __future__ import annotations

import json
import math
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from transformers import Trainer, TrainerCallback
from transformers.trainer import TRAINER_STATE_NAME, TRAINING_ARGS_NAME
from transformers.trainer_utils import has_length

from accelerators import CheckpointError, load_checkpoint, save_checkpoint
from accelerators.integrations._huggingface.loaders import DeviceLoader
from accelerators.integrations._huggingface.state import data_world_size
from accelerators.integrations._transformers.place import KEY, Place, inferred, is_reordered, recorded, shortening

_ORDER_FILE = "data_order.pt"


class PositionCallback(TrainerCallback):
    """Counts the samples of a run. Where `Trainer` would resume at another, it runs the rest as a shorter epoch.

    Attributes:
        is_shortened: Whether the loader now lacks the samples that are done.
    """

    _epoch = _first_step = 0
    _shown_step: int | None = None
    is_shortened = False

    def __init__(self) -> None:
        self._shortening = ExitStack()
        self._place = Place(1, 1, 1)
        self._loader: Any = None
        self._length: int | None = None
        self._batches_left = math.inf
        self._before_first_step: Callable[[], None] | None = None

    def plan(
        self, args: Any, loader: Any, batch_size: int, checkpoint: str | None, totals: tuple[int, int, int]
    ) -> tuple[int, int]:
        """`totals` are `Trainer`'s epochs, steps in an epoch and steps in all. Returns the new first and last."""
        epochs, updates, steps = totals
        self.close()
        ranks = 1 if args.accelerator_config.split_batches else data_world_size()
        now = self._place = Place(batch_size, args.gradient_accumulation_steps, ranks)
        self._loader, self._length = loader, len(loader) if has_length(loader) else None
        if checkpoint is None or not (path := Path(checkpoint, TRAINER_STATE_NAME)).is_file():
            return epochs, steps
        state = json.loads(path.read_text(encoding="utf-8"))
        now.step = state["global_step"]
        now.epoch, done = divmod(now.step, updates)
        if args.ignore_data_skip:
            return epochs, steps
        now.samples = done * now.accumulation * now.rows
        saved = (
            recorded(state) or inferred(state, path.with_name(TRAINING_ARGS_NAME), args, loader, now) or replace(now)
        )
        if saved.samples and isinstance(loader, DeviceLoader) and (order := path.with_name(_ORDER_FILE)).is_file():
            loader.load_position(load_checkpoint(order))
        agrees = (saved.epoch, saved.samples) == (now.epoch, now.samples) and not is_reordered(loader, saved, now)
        shortened = shortening(loader, saved, now, args) if saved.samples else ExitStack()
        if agrees and not (shortened and self._would_lose_last_update()):
            return epochs, steps
        if shortened is None:
            raise CheckpointError(
                f"{checkpoint} was saved within an epoch, with batches of {saved.batch_size}, {saved.accumulation} "
                f"accumulation step(s) and {saved.ranks} rank(s). This loader's order may depend on those, so its next "
                "sample is unknown. Keep them, resume from the end of an epoch, or set ignore_data_skip=True."
            )
        self._shortening.enter_context(shortened)
        now.epoch, now.samples = saved.epoch, saved.samples
        now.grouped_by = saved.grouping if saved.samples else None
        if self._length is not None and not len(loader):
            self.close()
            now.begin(now.epoch + 1)
        self._shown_step, self.is_shortened = now.epoch * updates, now.samples > 0
        if self._length is None:
            return epochs, steps
        rest = math.ceil(len(loader) / now.accumulation)
        if args.max_steps < 0:
            steps = now.step + max(steps - (now.epoch + 1) * updates + rest, 0)
        return now.epoch + (1 + math.ceil((steps - now.step - rest) / updates) if steps > now.step else 0), steps

    def save_order(self, folder: str) -> None:
        """Store a shuffle that does not follow from the seed and the epoch, such as that of grouping by length."""
        if isinstance(self._loader, DeviceLoader) and self._loader.position.draws_globally:
            save_checkpoint(self._loader.save_position(), Path(folder, _ORDER_FILE), collective=False)

    def steer(self, state: Any) -> None:
        """Show `Trainer` the step at which its first epoch would begin, until it has derived that epoch."""
        if self._shown_step is None:
            return

        def go_on(*args: Any, **kwargs: Any) -> None:
            del state.init_training_references
            state.global_step = self._place.step
            state.init_training_references(*args, **kwargs)

        state.global_step, state.init_training_references = self._shown_step, go_on

    def before_first_step(self, action: Callable[[], None]) -> None:
        self._before_first_step = action

    def close(self) -> None:
        self._shortening.close()
        self._shown_step, self.is_shortened, self._before_first_step = None, False, None

    def on_epoch_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        skipped = 0 if self.is_shortened else self._place.samples // self._place.rows
        self._batches_left = math.inf if self._length is None else len(self._loader) - skipped
        self._epoch, self._first_step = self._place.epoch, state.global_step

    def on_step_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        action, self._before_first_step = self._before_first_step, None
        if action:
            action()

    def on_substep_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._place.samples += self._place.rows
        self._batches_left -= 1

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self.on_substep_end(args, state, control)
        place = self._place
        if self._batches_left <= 0 or (
            isinstance(self._loader, DeviceLoader) and self._loader.position.is_between_epochs
        ):
            place.begin(self._epoch + 1)
        if self.is_shortened and self._length:
            state.epoch = place.epoch + place.samples / (self._length * place.rows)
        self._record(state)

    def on_epoch_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self.close()
        if self._length is None and self._place.samples and state.global_step == self._first_step:
            control.should_training_stop = False  # The checkpoint was saved at the stream's end, so it is not empty.
        if not control.should_training_stop:
            self._place.begin(self._epoch + 1)
            self._record(state)

    def _record(self, state: Any) -> None:
        self._place.step = state.global_step
        state.stateful_callbacks[KEY] = asdict(self._place)

    def _would_lose_last_update(self) -> bool:
        """After skipping batches, older releases miscount them, and never apply the epoch's last, shorter update."""
        place = self._place
        return bool(place.samples and (self._length or 0) % place.accumulation and not hasattr(Trainer, "_run_epoch"))

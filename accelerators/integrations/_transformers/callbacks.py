"""Callbacks that correct what `Trainer`'s loop does to the generators and to its count of tokens."""

from __future__ import annotations

from typing import Any

from transformers import TrainerCallback

from accelerators.integrations._huggingface.state import current_group, ranks_per_batch


class ResumeCallback(TrainerCallback):
    """Keeps the random numbers of a run that resumes between epochs the same as those of an unbroken one."""

    generators: dict[str, Any] | None = None
    """Their state after an epoch's last step."""

    def on_epoch_begin(self, *args: Any, **kwargs: Any) -> None:
        self.generators = None

    def on_epoch_end(self, *args: Any, **kwargs: Any) -> None:
        # On XLA, transformers calls `mark_step` at the end of each epoch, which reseeds the generator. A run that
        # resumes from that epoch's last step never makes that call, so its effect is undone here.
        if self.generators:
            current_group().device.set_rng_state(self.generators)


class TokenCallback(TrainerCallback):
    """Counts a batch's tokens once. `Trainer` adds them for each rank that ran it."""

    _counted = 0

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._counted = state.num_input_tokens_seen

    def on_substep_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._counted += (state.num_input_tokens_seen - self._counted) // ranks_per_batch()
        state.num_input_tokens_seen = self._counted

    on_step_end = on_substep_end

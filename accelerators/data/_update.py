"""One update of `accumulate`.

The update's total weight is known only at its last batch. So each batch adds the gradient of its weighted sum, divided
by a provisional scale that is the same on all ranks, and the gradients so far are rescaled whenever that scale changes.
At the last batch it becomes the total. At any time, the mean of the ranks' gradients is the job's sum over the scale.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import torch
from torch import Tensor

from accelerators._runtime.progress import progress
from accelerators._utils.parameters import parameters_of
from accelerators.data._gradients import Gradients, Leaves
from accelerators.data._loops import Loop
from accelerators.data._optimizer_steps import optimizer_steps
from accelerators.data._source import Cursor, Place
from accelerators.data._weights import weigh
from accelerators.errors import ArgumentError
from accelerators.protocol import Group, Update

if TYPE_CHECKING:
    from accelerators._interfaces.driver import Driver


class Pending(NamedTuple):
    """An update that no optimizer has stepped on yet, as a loader's state holds it. The sums are the job's."""

    start: Cursor
    taken: int
    """Its batches so far, times the size of a step."""
    complete: bool
    weight: float
    loss: float
    scale: float


@dataclass(frozen=True)
class Accumulation:
    """What the updates of one call of `accumulate` share."""

    device: Driver
    group: Group | None
    model: torch.nn.Module
    batches: int
    step_size: int
    scaler: torch.amp.GradScaler | None
    inputs: Leaves
    deliver: Callable[[Loop], Any]


class DeviceUpdate(Update):
    """`begin` is called when the script starts on the batches. It returns their loop, the part of the update that was
    restored, and what to do with gradients that exist already.
    """

    def __init__(
        self,
        shared: Accumulation,
        begin: Callable[[], tuple[Loop, Pending | None, Literal["add", "continue", "drop"]]],
    ) -> None:
        self._shared, self._begin = shared, begin
        self._loop: Loop | None = None
        self._done, self._awaits_backward, self._is_last = 0, False, False
        self._loss: Tensor | None = None
        self._steps_at_end = (0, 0)

    def __iter__(self) -> Iterator[Any]:
        if self._loop is not None:
            raise ArgumentError("An update's batches can be taken only once. Keep them if you need them again.")
        shared = self._shared
        self._loop, restored, earlier = self._begin()
        loop = self._loop
        self._gradients = Gradients(shared.model, shared.group, shared.inputs, earlier)
        self._start = restored.start if restored else loop.place().cursor
        self._place = loop.place()
        # One rank brings the job's sums, since they will be added up over the ranks again.
        brings = restored and not (shared.group and shared.group.rank)
        self._sums = self._on_device(*((restored.weight, restored.loss) if restored and brings else (0.0, 0.0)))
        self._scale = self._on_device(restored.scale if restored else 1.0)[0]
        if restored:
            self._done = restored.taken // shared.step_size
            if restored.complete:
                self._complete(self._on_device(restored.weight, restored.loss))
        return self._batches(loop)

    def _batches(self, loop: Loop) -> Iterator[Any]:
        shared = self._shared
        while self._loss is None and not loop.reloaded and loop.has_next():
            batch = [shared.deliver(loop)]
            loop.use()
            self._is_last = self._done + 1 >= shared.batches or not loop.has_next()
            self._awaits_backward = True
            with nullcontext() if self._is_last else getattr(shared.model, "no_sync", nullcontext)():
                yield batch.pop()
            if self._awaits_backward and not loop.reloaded:
                raise ArgumentError(
                    "A batch of this update was left without update.backward(loss), so the ranks' gradients are "
                    "incomplete. Call it once for each batch. To leave a batch out, pass weight=0."
                )
            if not self._is_last:  # The last batch shares its graph with the optimizer's step.
                shared.device.mark_step()

    @property
    def loss(self) -> Tensor:
        if self._loss is None:
            raise ArgumentError("update.loss was read before the update's last batch. Read it after the inner loop.")
        return self._loss

    def backward(self, loss: Tensor, weight: Tensor | float | None = None) -> None:
        shared, loop = self._shared, self._loop
        if not self._awaits_backward or loop is None or loop.step is None:
            raise ArgumentError(
                "update.backward() must be called once for each batch, inside `for batch in update`. Add up a batch's "
                "losses, and pass their sum."
            )
        if not self._gradients.unchanged():
            raise ArgumentError(
                "The gradients were changed between two batches of an update, when they are not yet to scale. Pass "
                "every loss to update.backward(), and clip, step or clear the gradients after the inner loop."
            )
        total, own_weight, keep = weigh(shared.device, loop, loss, weight)
        self._sums = self._sums + torch.stack([own_weight, total.detach()])
        scaler = shared.scaler if shared.scaler and shared.scaler.is_enabled() else None
        factor = sums = None
        # float16 has no room for the gradient of a sum, so there the scale follows the weight from batch to batch.
        if self._is_last or scaler or self._gradients.has_float16:
            sums = self._job_sums()
            estimate = sums[0] if self._is_last else sums[0] * self._on_device(shared.batches / (self._done + 1))[0]
            scale = torch.where(estimate != 0, estimate, self._scale)
            factor, self._scale = self._scale / scale, scale
        scaled = total * ((shared.group.world_size if shared.group else 1) / self._scale)
        self._gradients.backward(scaler.scale(scaled) if scaler else scaled, factor, keep, loop.step.rows)
        self._done, self._awaits_backward, self._place = self._done + 1, False, loop.place()
        if self._is_last and sums is not None:
            self._gradients.finish()
            self._complete(sums)

    def require_complete(self) -> None:
        if self._loss is None and not (self._loop and self._loop.reloaded):
            raise ArgumentError(
                "An update was left before update.backward() was called for all of its batches, so its gradients are "
                "incomplete. Loop over the whole update. To stop in the middle of one, leave both loops."
            )

    def before_step(self, optimizer: torch.optim.Optimizer) -> None:
        if self._loop is not None and self._loss is None:
            own = set(map(id, self._shared.model.parameters()))
            if any(id(each) in own for each in parameters_of(optimizer)):
                self.require_complete()

    def is_under_way(self) -> bool:
        """From its first batch until its gradients are used."""
        if self._loop is None or self._loop.reloaded:
            return False
        stepped = self._steps_at_end != (optimizer_steps.count, progress.steps)
        return self._loss is None or (not stepped and self._gradients.unchanged())

    def pending(self) -> tuple[Place, Pending | None] | None:
        """What a state must hold of this update, or None unless it is under way. This is a collective.

        A batch that has had no backward pass yet comes again after a restore.
        """
        if not self.is_under_way():
            return None
        if not self._done:
            return self._place, None
        if self._loss is None:
            self._gradients.average()
        self._gradients.allow_change()  # A checkpoint averages them in place.
        sums = self._job_sums()
        self._shared.device.mark_step()
        (weight, loss), taken = sums.tolist(), self._done * self._shared.step_size
        return self._place, Pending(self._start, taken, self._loss is not None, weight, loss, self._scale.item())

    def _complete(self, sums: Tensor) -> None:
        self._loss = sums[1] / torch.where(sums[0] != 0, sums[0], 1)
        self._steps_at_end = optimizer_steps.count, progress.steps

    def _job_sums(self) -> Tensor:
        return self._shared.group.all_reduce(self._sums) if self._shared.group else self._sums

    def _on_device(self, *numbers: float) -> Tensor:
        """As data: a lazy device would compile a number, or a tensor without dimensions, into its graph."""
        return self._shared.device.to(torch.tensor(numbers, dtype=torch.float32, device="cpu"), non_blocking=True)

"""Moving batches to the device ahead of the loop.

Copies are started from the loop's own thread, and do not block it. A second thread would race with a lazy device's
step marks, and put half-made tensors into their graphs. Only pinning, for workers' batches, has a thread: torch's.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Generator
from typing import TYPE_CHECKING, Any, cast

import torch

from accelerators.data._source import Step

if TYPE_CHECKING:
    from accelerators._interfaces.driver import Driver


class Prefetcher:
    def __init__(self, device: Driver, depth: int) -> None:
        self._device, self._depth = device, depth
        self._module = cast(Any, getattr(torch, device.device_type, None))
        # A stack that compiles for each shape orders its copies itself, and its streams may refuse to be used.
        eager = device.device_type != "cpu" and device.async_copies and not device.static_shapes
        self.pins = eager and all(hasattr(self._module, name) for name in ("Stream", "stream", "current_stream"))
        self._stream = self._module.Stream() if self.pins else None

    def move(self, steps: Generator[Step, None, None]) -> Generator[Step, None, None]:
        """The same steps on the device. An error waits until the loop reaches the batch that caused it."""
        ready: deque[tuple[Step, Any]] = deque()
        failure: Exception | None = None
        try:
            try:
                for step in steps:
                    ready.append((step, self._start_copy(step)))
                    del step  # Or a delivered batch could stay on the device for one more step.
                    if len(ready) > self._depth:
                        yield self._finish_copy(*ready.popleft())
            except Exception as error:
                failure = error
            while ready:
                yield self._finish_copy(*ready.popleft())
            if failure:
                raise failure
        finally:
            failure = None
            while ready:
                self._finish_copy(*ready.popleft())
            steps.close()

    def _start_copy(self, step: Step) -> Any:
        if self._stream is None:
            step.batch = self._device.to(step.batch, non_blocking=True)
            return None
        pinned = step.pin_memory().batch
        # The copy may reuse the memory of a batch that queued kernels still read. Waiting for them is as safe as
        # record_stream(), which Gaudi ignores by default, and the copy still overlaps the next step.
        self._stream.wait_stream(self._module.current_stream())
        with self._module.stream(self._stream):
            step.batch = self._device.to(pinned, non_blocking=True)
        return self._stream.record_event(), pinned

    def _finish_copy(self, step: Step, copy: Any) -> Step:
        if copy:
            self._module.current_stream().wait_event(copy[0])
        return step

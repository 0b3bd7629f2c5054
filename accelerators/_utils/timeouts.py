"""Waiting with a deadline, in ways that Ctrl-C can interrupt."""

from __future__ import annotations

import queue
import threading
import time
from collections.abc import Callable, Iterator
from typing import TypeVar

T = TypeVar("T")


def attempts(seconds: float) -> Iterator[None]:
    """Yield at once, then at growing intervals until the time is up."""
    deadline, pause = time.monotonic() + seconds, 0.001
    yield
    while (left := deadline - time.monotonic()) > 0:
        time.sleep(min(pause, left))
        pause = min(pause * 1.3, 0.25)
        yield


def call_with_deadline(function: Callable[[], T], seconds: float) -> T:
    """Call into torch's store from a thread, since it neither sees signals nor always keeps its own deadline."""
    outcome: queue.SimpleQueue[tuple[T] | Exception] = queue.SimpleQueue()

    def call() -> None:
        try:
            outcome.put((function(),))
        except Exception as error:
            outcome.put(error)

    threading.Thread(target=call, name="accelerators-store", daemon=True).start()
    try:
        result = outcome.get(timeout=max(seconds, 0))
    except queue.Empty:
        raise TimeoutError from None
    if isinstance(result, Exception):
        raise result
    return result[0]

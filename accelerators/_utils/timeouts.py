"""Waiting with a deadline, in ways that Ctrl-C can interrupt."""

from __future__ import annotations

import queue
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import TypeVar

from accelerators.errors import ArgumentError

T = TypeVar("T")

# Longer waits overflow the nanosecond clocks under torch's store.
_LONGEST = timedelta(days=3650)

_overdue: weakref.WeakSet[threading.Thread] = weakref.WeakSet()


def as_duration(name: str, value: timedelta | float) -> timedelta:
    seconds = value.total_seconds() if isinstance(value, timedelta) else value
    if not isinstance(seconds, (int, float)) or not seconds > 0:
        raise ArgumentError(f"{name} is {value!r}, but must be a positive timedelta or number of seconds.")
    return timedelta(seconds=min(seconds, _LONGEST.total_seconds()))


def attempts(seconds: float) -> Iterator[None]:
    """Yield at once, then at growing intervals until the time is up."""
    deadline, pause = time.monotonic() + seconds, 0.001
    yield
    while (left := deadline - time.monotonic()) > 0:
        time.sleep(min(pause, left))
        pause = min(pause * 1.3, 0.25)
        yield


def call_with_deadline(function: Callable[[], T], seconds: float) -> T:
    """Call into torch's store or gloo from a thread, since they neither see signals nor always keep their deadline."""
    outcome: queue.SimpleQueue[tuple[T] | Exception] = queue.SimpleQueue()

    def call() -> None:
        try:
            outcome.put((function(),))
        except Exception as error:
            outcome.put(error)

    thread = threading.Thread(target=call, name="accelerators-store", daemon=True)
    thread.start()
    try:
        result = outcome.get(timeout=max(seconds, 0))
    except queue.Empty:
        _overdue.add(thread)
        raise TimeoutError from None
    if isinstance(result, Exception):
        raise result
    return result[0]


def overdue_calls() -> list[threading.Thread]:
    """The threads of calls that missed their deadline, and have still not returned."""
    return [thread for thread in _overdue if thread.is_alive()]

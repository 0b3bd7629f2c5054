"""Streams and events in CUDA's shape. Every operator has finished when it returns, so nothing is ever waited for."""

from __future__ import annotations

import itertools
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, ClassVar

import torch

from accelerators.simulation.eager import _internals
from accelerators.simulation.eager._state import DeviceState


class Streams:
    """One device's stream and event classes, and each thread's current stream."""

    def __init__(self, state: DeviceState) -> None:
        self.Stream: type[Stream] = type("Stream", (Stream,), {"_streams": self})
        self.Event: type[Event] = type("Event", (Event,), {"_streams": self})
        self.state = state
        self.ids = itertools.count(1)
        self._thread = threading.local()

    def default_stream(self, device: Any = None) -> Stream:
        # Kept, because compiled code asks for it at each call, and Dynamo cannot trace the making of a stream.
        default: Stream | None = getattr(self._thread, "default", None)
        if default is None or default.device_index != self.state.current_index:
            default = self._thread.default = self.Stream(stream_id=0)
        return default

    def current_stream(self, device: Any = None) -> Stream:
        current: Stream | None = getattr(self._thread, "current", None)
        return self.default_stream() if current is None else current

    def set_stream(self, stream: Stream) -> None:
        self._thread.current = _checked(stream, Stream)

    @contextmanager
    def stream(self, stream: Stream | None) -> Iterator[None]:
        previous = self.current_stream()
        self.set_stream(previous if stream is None else stream)
        try:
            yield
        finally:
            self.set_stream(previous)


class Stream(torch.Stream):
    """A `torch.Stream`, since `Tensor.record_stream` takes no other. Making one starts the device."""

    _streams: ClassVar[Streams]

    def __new__(cls, device: Any = None, priority: int = 0, *, stream_id: int | None = None) -> Stream:
        state = cls._streams.state
        state.start()
        stream_id = next(cls._streams.ids) if stream_id is None else stream_id
        return _internals.new_stream(cls, stream_id, state.current_index)

    def __init__(self, device: Any = None, priority: int = 0, *, stream_id: int | None = None) -> None:
        self._outer: list[Stream] = []

    def __enter__(self) -> Stream:
        self._outer.append(self._streams.current_stream())
        self._streams.set_stream(self)
        return self

    def __exit__(self, *exception: object) -> None:
        self._streams.set_stream(self._outer.pop())

    def query(self) -> bool:
        return True

    def synchronize(self) -> None:
        pass

    def wait_stream(self, stream: Any) -> None:
        _checked(stream, Stream)

    def wait_event(self, event: Any) -> None:
        _checked(event, Event)

    def record_event(self, event: Any = None) -> Any:
        event = self._streams.Event() if event is None else _checked(event, Event)
        event.record(self)
        return event


class Event:
    """A point in a stream, which is the host's time at which it was recorded."""

    _streams: ClassVar[Streams]

    def __init__(self, enable_timing: bool = False, blocking: bool = False, interprocess: bool = False) -> None:
        self._timed = enable_timing
        self._time: float | None = None

    def record(self, stream: Stream | None = None) -> None:
        self._streams.state.start()
        self._time = time.perf_counter()

    def wait(self, stream: Stream | None = None) -> None:
        pass

    def query(self) -> bool:
        return True

    def synchronize(self) -> None:
        pass

    def elapsed_time(self, end_event: Event) -> float:
        """In milliseconds."""
        if not (self._timed and end_event._timed) or self._time is None or end_event._time is None:
            raise RuntimeError("Both events must be created with enable_timing=True, and recorded")
        return (end_event._time - self._time) * 1000


def _checked(value: Any, kind: type) -> Any:
    if not isinstance(value, kind):
        raise TypeError(f"Expected a {kind.__name__} of the device, but got {value!r}")
    return value

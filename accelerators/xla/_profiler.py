"""torch_xla's profiler and counters."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch_xla.debug.metrics as metrics
import torch_xla.debug.profiler as xp

from accelerators.protocol import Counters


@contextmanager
def profiler(folder: Path) -> Iterator[None]:
    xp.start_trace(str(folder))
    try:
        yield
    finally:
        xp.stop_trace()


def counters() -> Counters:
    # A counter is None until its first event.
    return Counters(
        compilations=metrics.counter_value("UncachedCompile") or 0,
        cpu_fallbacks={name: metrics.counter_value(name) or 0 for name in sorted(metrics.executed_fallback_ops())},
    )

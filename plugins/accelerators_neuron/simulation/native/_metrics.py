"""Stands in for `torch_neuronx.metrics`, after torch_neuronx/metrics.py.

A core also needs eager operators compiled. Here only `torch.compile`'s graphs count.
"""

import os
from collections import Counter

_enabled = os.environ.get("TORCH_NEURONX_METRICS_ENABLED") in ("1", "true", "TRUE", "yes", "YES")
_counters: Counter[str] = Counter()


def is_enabled() -> bool:
    return _enabled


def set_enabled(enabled: bool) -> None:
    global _enabled
    _enabled = enabled


def get_counter_value(name: str) -> int | None:
    """None until the counter's first event."""
    return _counters.get(name)


def _count_compilation() -> None:
    if _enabled:
        _counters["CompilationCache.TotalCompilations"] += 1

"""Stands in for `habana_frameworks.torch.hpu.metrics`, after torch/hpu/metrics/metrics.py.

The card compiles for every operator and shape. Here only `torch.compile`'s graphs count, and nothing falls back.
"""

from types import SimpleNamespace
from typing import Any

_METRICS: dict[str, dict[str, Any]] = {
    "graph_compilation": {"TotalNumber": 0, "TotalTime": 0, "AvgTime": 0},
    "cpu_fallback": {"TotalNumber": 0, "FallbackOps": {}},
}


def metric_global(name: str) -> Any:
    """None for an unknown name. `stats()` gives pairs, among them the metric's own dict of operators."""
    if name not in _METRICS:
        return None
    return SimpleNamespace(name=lambda: name, stats=lambda: list(_METRICS[name].items()))


def _count_compilation() -> None:
    _METRICS["graph_compilation"]["TotalNumber"] += 1

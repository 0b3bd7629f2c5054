"""A fresh process that chooses a device, with every shipped plugin installed."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

from benchmarks.timing import Figure, in_child, listed, medians

_PROGRAMS = {
    "ours": "from accelerators import get_device; get_device().probe()",
    "floor": "import pluggy, importlib.metadata; list(importlib.metadata.entry_points(group='accelerators'))",
}
_FOR_SCALE = {
    "torch": "import torch; torch.accelerator.is_available()",
    "Accelerate": "from accelerate import PartialState; PartialState().device",
    "Fabric": "from lightning.fabric import Fabric; Fabric().device",
}
# Not getrusage, whose peak survives exec and so can be the parent's.
_PRINT_PEAK = "; print(next(line for line in open('/proc/self/status') if 'VmHWM' in line).split()[1])"


def measure() -> Iterator[Figure]:
    runs = {name: partial(in_child, "-c", code + _PRINT_PEAK) for name, code in (_PROGRAMS | _FOR_SCALE).items()}
    seconds = medians({name: runs[name] for name in _PROGRAMS}, rounds=60)
    seconds |= medians({name: runs[name] for name in _FOR_SCALE}, rounds=3)
    yield Figure("Cold start", seconds["ours"] / seconds["floor"], "x the floor", 1.5, listed(seconds))
    ours, floor = (runs[name]() / 1024 for name in _PROGRAMS)
    yield Figure("Cold start, memory", ours, "MiB", 25, f"floor {floor:.3g} MiB")

"""Interleaved timing, and the figures that come of it."""

from __future__ import annotations

import json
import os
import random
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Figure:
    work: str
    value: float
    unit: str
    limit: float
    detail: str
    more_is_better: bool = False

    @property
    def holds(self) -> bool:
        return self.value >= self.limit if self.more_is_better else self.value <= self.limit

    def __str__(self) -> str:
        target = f"at {'least' if self.more_is_better else 'most'} {self.limit:g}"
        status = "ok" if self.holds else "MISSED"
        return f"{status:<7}{self.work}: {self.value:.4g} {self.unit} ({target})\n{'':7}{self.detail}"


def medians(
    contenders: Mapping[str, Callable[[], object]],
    rounds: int,
    calls: int = 1,
    clock: Callable[[], float] = time.perf_counter,
) -> dict[str, float]:
    """Seconds per call. Each round runs every contender, in an order that is shuffled alike on every rank."""
    order, shuffler = list(contenders), random.Random(0)
    times: dict[str, list[float]] = {name: [] for name in order}
    for _ in range(rounds + 1):
        shuffler.shuffle(order)
        for name in order:
            function, start = contenders[name], clock()
            for _ in range(calls):
                function()
            times[name].append((clock() - start) / calls)
    return {name: statistics.median(samples[1:]) for name, samples in times.items()}  # The first round warms up.


def listed(seconds: Mapping[str, float]) -> str:
    return ", ".join(f"{name} {_duration(value)}" for name, value in seconds.items())


def _duration(seconds: float) -> str:
    scale, unit = (1, "s") if seconds >= 1 else (1e3, "ms") if seconds >= 1e-3 else (1e6, "us")
    return f"{float(f'{seconds * scale:.3g}'):g} {unit}"


def in_child(*arguments: str) -> Any:
    """Run Python on the CPU, and parse the last line that it prints."""
    env = {**os.environ, "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    env.pop("PYTHONDONTWRITEBYTECODE", None)  # Or every import would be timed with its compiling.
    done = subprocess.run([sys.executable, *arguments], env=env, capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(done.stderr)
    return json.loads(done.stdout.splitlines()[-1])


def on_two_ranks(module: str) -> Any:
    return in_child("-m", "accelerators", "run", "--nproc", "2", "-m", module)

"""Saving 1 GiB of CPU tensors."""

from __future__ import annotations

import json
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

from benchmarks.timing import Figure, in_child, listed, medians

_BYTES = 2**30


def measure() -> Iterator[Figure]:
    seconds, extra = in_child("-m", __name__)
    yield Figure(
        "save_checkpoint of 1 GiB", seconds["ours"] / seconds["torch"], "x torch.save with fsync", 1.1, listed(seconds)
    )
    yield Figure("save_checkpoint, extra memory", 100 * extra / _BYTES, "%", 10, f"{extra / 2**20:.1f} MiB")


def _compare() -> None:
    import torch

    from accelerators import get_device, save_checkpoint

    state = {f"layer {index}": torch.rand(_BYTES // 4 // 256) for index in range(256)}
    with tempfile.TemporaryDirectory() as folder:

        def ours() -> None:
            save_checkpoint(state, Path(folder, "ours.pt"))

        def raw() -> None:
            with Path(folder, "raw.pt").open("wb") as file:
                torch.save(state, file)
                file.flush()
                os.fsync(file.fileno())

        device = get_device("cpu")
        before = device.memory().used
        ours()
        peak = device.memory().peak
        assert before and peak
        print(json.dumps([medians({"ours": ours, "torch": raw}, rounds=9), peak - before]))


if __name__ == "__main__":
    _compare()

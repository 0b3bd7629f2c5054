"""`Checkpoints` beside torch.distributed.checkpoint, on 1 GiB of CPU tensors."""

from __future__ import annotations

import itertools
import json
import shutil
import statistics
import sys
import tempfile
import time
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from benchmarks.timing import Figure, in_child, listed, medians

_BYTES = 2**30
_TENSORS = 256
_ROUNDS = 11


def measure() -> Iterator[Figure]:
    stall, written, first = in_child("-m", __name__, "save")
    work = "Checkpoints.save of 1 GiB stops the caller"
    yield Figure(work, stall["ours"] / stall["copy"], "x one copy into ready memory", 1.2, listed(stall))
    yield Figure(work, stall["ours"] / stall["dcp.async_save"], "x dcp.async_save", 1, listed(stall))
    ratio = written["ours"] / written["dcp.save"]
    yield Figure("Checkpoints.save until written", ratio, "x dcp.save", 1.3, listed(written))
    yield Figure("Checkpoints.save, extra memory", first / _BYTES, "copies", 1.05, f"{first / 2**20:.0f} MiB at most")

    growth = in_child("-m", __name__, "growth")
    yield Figure(
        "Checkpoints.save, growth over 50 saves of 64 MiB", growth / 2**20, "MiB", 4, "from the second save on"
    )
    seconds = in_child("-m", __name__, "restore")
    ratio = seconds["ours"] / seconds["dcp.load"]
    yield Figure("Checkpoints.restore of 1 GiB, with its checks", ratio, "x dcp.load", 1.3, listed(seconds))


def _state(size: int = _BYTES) -> dict[str, Any]:
    import torch

    return {"model": torch.nn.ParameterList(torch.rand(size // 4 // _TENSORS) for _ in range(_TENSORS))}


def _save(folder: Path) -> object:
    import torch
    import torch.distributed.checkpoint as dcp

    from accelerators import get_device
    from accelerators.checkpoint import Checkpoints

    state, device, checkpoints = _state(), get_device("cpu"), Checkpoints(folder / "ours")
    before = device.memory().used
    checkpoints.save(state, 0)
    checkpoints.wait()
    peak = device.memory().peak
    assert before and peak
    sources = list(state["model"].state_dict().values())
    ready, steps = [torch.zeros_like(each) for each in sources], itertools.count(1)

    def copy() -> Callable[[], object]:
        for target, source in zip(ready, sources, strict=True):
            target.copy_(source)
        return list

    def ours() -> Callable[[], object]:
        checkpoints.save(state, next(steps))
        return checkpoints.wait

    def theirs() -> Callable[[], object]:
        dcp.save(state, checkpoint_id=folder / "dcp")
        return list

    def theirs_async() -> Callable[[], object]:
        future: Any = dcp.async_save(state, checkpoint_id=folder / "async")
        return future.result  # type: ignore[no-any-return]

    returned, finished = defaultdict(list), defaultdict(list)
    contenders = {"ours": ours, "copy": copy, "dcp.async_save": theirs_async, "dcp.save": theirs}
    for _ in range(_ROUNDS + 1):
        for name, contender in contenders.items():
            start = time.perf_counter()
            wait = contender()
            returned[name].append(time.perf_counter() - start)
            wait()
            finished[name].append(time.perf_counter() - start)
            for written in folder.iterdir():  # Deleting is timed for nobody.
                shutil.rmtree(written)
    stall = {name: statistics.median(returned[name][1:]) for name in ("ours", "copy", "dcp.async_save")}
    return stall, {name: statistics.median(finished[name][1:]) for name in ("ours", "dcp.save")}, peak - before


def _growth(folder: Path) -> object:
    from accelerators import get_device
    from accelerators.checkpoint import Checkpoints

    state, device, checkpoints, used = _state(2**26), get_device("cpu"), Checkpoints(folder, keep=1), []
    for step in range(51):
        checkpoints.save(state, step)
        checkpoints.wait()
        used.append(device.memory().used or 0)
    return max(used[-1] - used[1], 0)


def _restore(folder: Path) -> object:
    import torch.distributed.checkpoint as dcp

    from accelerators.checkpoint import Checkpoints

    state, checkpoints = _state(), Checkpoints(folder)
    checkpoints.save(state, 1)
    checkpoints.wait()
    return medians(
        {
            "ours": lambda: Checkpoints(folder).restore(state),
            "dcp.load": lambda: dcp.load(state, checkpoint_id=folder / "step-000000001"),
        },
        rounds=7,
    )


if __name__ == "__main__":
    warnings.simplefilter("ignore")  # torch warns that there is no process group.
    with tempfile.TemporaryDirectory() as temporary:
        print(json.dumps({"save": _save, "growth": _growth, "restore": _restore}[sys.argv[1]](Path(temporary))))

"""Starting a process group on two gloo ranks, imports aside. Each sample is a fresh pair of processes."""

from __future__ import annotations

import json
import os
import socket
import statistics
import time
from collections.abc import Callable, Iterator
from multiprocessing import get_context
from typing import Any

from benchmarks.timing import Figure, in_child, listed

_ROUNDS = 30


def measure() -> Iterator[Figure]:
    seconds = in_child("-m", __name__)
    yield Figure(
        "init_process_group()", (seconds["ours"] - seconds["torch"]) * 1e3, "ms over torch", 50, listed(seconds)
    )


def _rank(start: Callable[[], object], rank: int, port: int, gate: Any, times: Any) -> None:
    os.environ.update(RANK=str(rank), WORLD_SIZE="2", MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    gate.wait()
    # Rank 0 gets a lead: torch's client sleeps for up to a second if it finds no server, which would flatter us.
    time.sleep(0.01 * rank)
    began = time.perf_counter()
    start()
    times[rank] = time.perf_counter() - began
    gate.wait(60)


def _compare() -> None:
    import torch.distributed as dist

    import accelerators.distributed.bootstrap  # noqa: F401
    from accelerators import get_device

    starts: dict[str, Callable[[], object]] = {"ours": get_device("cpu").init_process_group}
    starts["torch"] = lambda: dist.init_process_group("gloo")
    fork = get_context("fork")
    samples: dict[str, list[float]] = {name: [] for name in starts}
    for _ in range(_ROUNDS):
        for name, start in starts.items():
            with socket.create_server(("127.0.0.1", 0)) as holder:
                port = holder.getsockname()[1]
            gate, times = fork.Barrier(2), fork.Array("d", 2)
            ranks = [fork.Process(target=_rank, args=(start, rank, port, gate, times)) for rank in range(2)]
            for process in ranks:
                process.start()
            for process in ranks:
                process.join()
            if any(process.exitcode for process in ranks):
                raise SystemExit(f"A rank failed to start with {name}.")
            samples[name].append(max(times[:]))
    print(json.dumps({name: statistics.median(times) for name, times in samples.items()}))


if __name__ == "__main__":
    _compare()

"""The watchdogs' traffic as the job grows. Each has its own connection to one real store, and is polled by hand."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from datetime import timedelta

from benchmarks.rendezvous import CountingStore, allow_many_connections
from benchmarks.timing import Figure

_FEW, _MANY = 64, 640


def measure() -> Iterator[Figure]:
    (few, _), (many, report) = traffic(_FEW), traffic(_MANY)
    for work in few:
        detail = f"{few[work]:,} at {_FEW} ranks, {many[work]:,} at {_MANY}"
        yield Figure(work, many[work] / few[work], "x for 10 x the ranks", 12, detail)
    lines = report.splitlines()
    yield Figure(
        f"A report for {_MANY} ranks", len(lines), "lines", 40, f"the longest has {max(map(len, lines))} characters"
    )


def traffic(world_size: int) -> tuple[dict[str, int], str]:
    """Operations and bytes over all ranks, of one interval in a healthy job and of one report, and that report."""
    import torch.distributed as dist

    from accelerators.diagnostics._watchdog import Member, Watchdog

    allow_many_connections()
    patience = timedelta(minutes=5)
    server = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False, timeout=patience)
    sizes: list[int] = []
    watchdogs = [
        Watchdog(
            CountingStore(dist.TCPStore("127.0.0.1", server.port, timeout=patience), sizes, threading.Event()),
            Member(rank, range(world_size), rank == 0, "rank 0", rank == 1),
            seconds=300,
        )
        for rank in range(world_size)
    ]
    figures = {}

    def record(work: str) -> None:
        figures[f"{work}, store operations"], figures[f"{work}, store bytes"] = len(sizes), sum(sizes)
        sizes.clear()

    for watchdog in watchdogs:
        watchdog._poll()
    record("A healthy job")
    watchdogs[0].request_report([])
    server.wait(["1/answers"])
    for watchdog in watchdogs[1:]:
        watchdog._poll()
    server.wait(["1/report"])
    record("One report")
    return figures, server.get("1/report").decode()

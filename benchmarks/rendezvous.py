"""The rendezvous's traffic as the job grows: ranks are threads, each with its own connection to one real store."""

from __future__ import annotations

import resource
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from typing import Any

from benchmarks.timing import Figure

_FEW, _MANY = 64, 640


def measure() -> Iterator[Figure]:
    few, many = traffic(_FEW), traffic(_MANY)
    for index, what in enumerate(("operations", "bytes")):
        detail = f"{few[index]:,} at {_FEW} ranks, {many[index]:,} at {_MANY}"
        yield Figure(f"The rendezvous, store {what}", many[index] / few[index], "x for 10 x the ranks", 12, detail)


class CountingStore:
    def __init__(self, store: Any, sizes: list[int], first_set: threading.Event) -> None:
        self._store, self._sizes, self._first_set = store, sizes, first_set

    def __getattr__(self, name: str) -> Callable[..., Any]:
        def counted(*arguments: Any) -> Any:
            result = getattr(self._store, name)(*arguments)
            self._sizes.append(
                sum(len(part if isinstance(part, bytes) else str(part)) for part in (*arguments, result))
            )
            if name == "set":
                self._first_set.set()
            return result

        return counted


def allow_many_connections() -> None:
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(most_files, 65536), most_files))


def traffic(world_size: int) -> tuple[int, int]:
    """Operations and bytes, over all ranks and every round."""
    import torch.distributed as dist

    from accelerators import Host, Ranks, get_device
    from accelerators._runtime.activation import Activation
    from accelerators.distributed.bootstrap import place_ranks
    from accelerators.distributed.rendezvous.rounds import Rendezvous
    from accelerators.distributed.rendezvous.store import StoreConnection
    from accelerators.distributed.rendezvous.validation import order_ranks

    allow_many_connections()
    patience = timedelta(minutes=5)
    server = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False, timeout=patience)
    sizes: list[int] = []
    opened = threading.Event()
    device: Any = get_device("cpu", host=Host.from_snapshot({"version": 1}))

    def connect() -> Any:
        return CountingStore(dist.TCPStore("127.0.0.1", server.port, timeout=patience), sizes, opened)

    def take_part(rank: int, store: Any) -> None:
        if rank:
            opened.wait()  # Before that a rank polls, which depends on time and not on the size of the job.
        rendezvous = Rendezvous(
            StoreConnection(store, connect, "the store"), rank, world_size, None, patience.total_seconds()
        )
        place_ranks(rendezvous, device, Activation(device), Ranks(rank, world_size))
        rendezvous.round("activate")
        rendezvous.round("start the backend", {"backend_rank": rank}, order_ranks)
        rendezvous.leave(counter="started")

    stores = [connect() for _ in range(world_size)]
    with ThreadPoolExecutor(world_size) as pool:
        list(pool.map(take_part, range(world_size), stores))
    return len(sizes), sum(sizes)

"""`Device.loader` and `stop_signal` on two CPU ranks."""

from __future__ import annotations

import json
import statistics
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any

from benchmarks.timing import Figure, listed, medians, on_two_ranks

if TYPE_CHECKING:
    from accelerators import Group

_SAMPLES, _BATCH_SIZE = 12_800, 32
_MANY_SAMPLES = 10_000_000
_STEP_SECONDS = 0.005


def measure() -> Iterator[Figure]:
    epochs, (resume, loaded), call = on_two_ranks(__name__)
    for kind, seconds in epochs.items():
        work, detail = f"An epoch of small batches from {kind}", listed(seconds)
        yield Figure(work, seconds["ours"] / seconds["torch"], "x DistributedSampler", 1.1, detail)
        yield Figure(work, seconds["ours"] / seconds["accelerate"], "x Accelerate", 1, detail)
    yield Figure("Resuming at the end of 10 million samples", resume, "s", 1, "shuffled; until the first batch")
    yield Figure("Skipped samples that the resume loaded", loaded, "samples", 0, "counted by the data set")
    yield Figure("stop_signal's call", 100 * call / _STEP_SECONDS, "% of a 5 ms step", 1, listed({"a call": call}))


class _Rows:
    """Like a user's own data set, it might draw random numbers, so the loader seeds each batch."""

    def __init__(self, *columns: Any) -> None:
        self._columns = columns

    def __len__(self) -> int:
        return len(self._columns[0])

    def __getitem__(self, index: int) -> tuple[Any, ...]:
        return tuple(column[index] for column in self._columns)


class _Counted:
    loaded = 0

    def __len__(self) -> int:
        return _MANY_SAMPLES

    def __getitem__(self, index: int) -> int:
        self.loaded += 1
        return index


def _epochs(group: Group, data: Any) -> dict[str, float]:
    from accelerate import PartialState
    from accelerate.data_loader import prepare_data_loader
    from torch.utils.data import DataLoader, DistributedSampler

    PartialState(cpu=True)
    target = group.device.torch_device
    plain = DataLoader(data, _BATCH_SIZE, sampler=DistributedSampler(data))
    ours = group.device.loader(DataLoader(data, _BATCH_SIZE, shuffle=True))
    theirs = prepare_data_loader(DataLoader(data, _BATCH_SIZE, shuffle=True), target, put_on_device=True)
    assert len(plain) == len(ours) == len(theirs)

    def epoch(loader: Iterable[Any]) -> Callable[[], object]:
        return lambda: deque(loader, maxlen=0)

    return medians({"ours": epoch(ours), "torch": epoch(plain), "accelerate": epoch(theirs)}, rounds=15)


def _resume(group: Group) -> tuple[float, int]:
    from torch.utils.data import DataLoader

    seconds = []
    for _ in range(3):
        data: Any = _Counted()
        loader = group.device.loader(DataLoader(data, _BATCH_SIZE, shuffle=True))
        state = loader.state_dict()
        state["cursor"]["offset"] = _MANY_SAMPLES - _BATCH_SIZE * group.world_size
        start = time.perf_counter()
        loader.load_state_dict(state)
        batch = next(iter(loader))
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds), data.loaded - len(batch)


def _stop_call(group: Group) -> float:
    """The time inside the call, between steps that keep both cores busy and end in an all-reduce, as training does."""
    import torch

    stop, gradient, seconds = group.stop_signal(), torch.zeros(1), []
    for _ in range(400):
        end = time.perf_counter() + _STEP_SECONDS
        while time.perf_counter() < end:
            pass
        group.all_reduce(gradient)
        start = time.perf_counter()
        stop()
        seconds.append(time.perf_counter() - start)
    return max(group.all_gather_object(statistics.median(seconds)))


def _compare() -> None:
    import torch
    from torch.utils.data import TensorDataset

    from accelerators import get_device

    with get_device("cpu").init_process_group() as group:
        columns = torch.rand(_SAMPLES, 16), torch.arange(_SAMPLES)
        kinds = {"a TensorDataset": TensorDataset(*columns), "a custom data set": _Rows(*columns)}
        epochs = {kind: _epochs(group, data) for kind, data in kinds.items()}
        group.print(json.dumps([epochs, _resume(group), _stop_call(group)]))


if __name__ == "__main__":
    _compare()

"""The collectives and moves that a training loop calls at every step, on two gloo ranks."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from benchmarks.timing import Figure, listed, medians, on_two_ranks

if TYPE_CHECKING:
    from accelerators import Group

Contenders = dict[str, Callable[[], object]]


def measure() -> Iterator[Figure]:
    large, huge, metrics, move = on_two_ranks(__name__)
    # The check of the call costs one exchange whatever the size, so its share depends on the machine.
    added, ratio = (large["ours"] - large["torch"]) * 1e6, large["ours"] / large["torch"]
    yield Figure("all_reduce of 4 MiB", added, "us over torch", 1000, f"{ratio:.3g} x torch; {listed(large)}")
    added, ratio = (huge["ours"] - huge["torch"]) * 1e6, huge["ours"] / huge["torch"]
    yield Figure("all_reduce of 64 MiB", ratio, "x torch", 1.05, f"{added:.0f} us over torch; {listed(huge)}")
    for work, seconds, limit in (("Reducing 64 metrics", metrics, 10), ("to() on 16 tensors", move, 1.5)):
        speedup = seconds["Accelerate"] / seconds["ours"]
        yield Figure(work, speedup, "x faster than Accelerate", limit, listed(seconds), more_is_better=True)


def _reductions(group: Group, accelerator: Any, fabric: Any, data: Any, flat: Callable[[], Any]) -> Contenders:
    import torch.distributed as dist

    return {
        "ours": lambda: group.all_reduce(data),
        "torch": lambda: dist.all_reduce(flat()),
        "torch again": lambda: dist.all_reduce(flat()),  # Shows the noise.
        "Accelerate": lambda: accelerator.reduce(data, "sum"),
        "Fabric": lambda: fabric.all_reduce(data, reduce_op="sum"),
    }


def _on_each_rank() -> None:
    import torch
    from accelerate import Accelerator
    from accelerate.utils import send_to_device
    from lightning.fabric import Fabric

    from accelerators import get_device

    with get_device("cpu").init_process_group() as group:
        accelerator = Accelerator(cpu=True)
        fabric = Fabric(accelerator="cpu", devices=2, strategy="ddp")
        fabric.launch()
        if not accelerator.num_processes == fabric.world_size == 2:
            raise SystemExit("A framework runs alone, so its times would mean nothing.")
        large, huge = torch.zeros(2**20), torch.zeros(2**24)  # Zeros, since Fabric adds in place.
        metrics = {f"metric {index}": torch.zeros(()) for index in range(64)}
        batch = {f"input {index}": torch.ones(8, 8) for index in range(16)}
        cpu = accelerator.device
        moves: Contenders = {
            "ours": lambda: group.device.to(batch),
            "torch": lambda: {name: tensor.to(cpu) for name, tensor in batch.items()},
            "Accelerate": lambda: send_to_device(batch, cpu),
            "Fabric": lambda: fabric.to_device(batch),
        }
        results = [
            medians(_reductions(group, accelerator, fabric, large, large.clone), rounds=300, calls=3),
            medians(_reductions(group, accelerator, fabric, huge, huge.clone), rounds=80),
            medians(_reductions(group, accelerator, fabric, metrics, lambda: torch.stack([*metrics.values()])), 200, 5),
            medians(moves, rounds=100, calls=100),
        ]
        if group.rank == 0:
            print(json.dumps(results))


if __name__ == "__main__":
    _on_each_rank()

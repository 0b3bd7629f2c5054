"""A data-parallel training step of 5 ms, on two gloo ranks, against torch's DDP by hand."""

from __future__ import annotations

import functools
import json
import random
import statistics
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from benchmarks.timing import Figure, listed, medians, on_two_ranks

if TYPE_CHECKING:
    from collections.abc import Iterator

    from accelerators import Group

_STEP_SECONDS = 0.005
_SETS, _ROUNDS, _STEPS = 40, 25, 8
"""On two cores one step differs from the next by a quarter, so it takes thousands to see one percent."""
_UNTIMED_STEPS = 2
"""After a change of contender, only the code that all of them share is in the caches."""


def measure() -> Iterator[Figure]:
    wall, cpu = map(_typical, on_two_ranks(__name__))
    yield Figure("Training step", wall["ours"] / wall["torch"], "x hand-written DDP", 1.03, listed(wall))
    added = (cpu["ours"] - cpu["torch"]) * 1e6
    yield Figure("Training step, CPU time", added, "us over hand-written DDP", 0.03 * _STEP_SECONDS * 1e6, listed(cpu))


def _typical(rounds: list[dict[str, float]]) -> dict[str, float]:
    """torch's median, and the others by their median distance from it in a round, since the machine's speed drifts."""
    base = statistics.median(each["torch"] for each in rounds)
    return {name: base + statistics.median(each[name] - each["torch"] for each in rounds) for name in sorted(rounds[0])}


def _contenders(group: Group, accelerator: Any, fabric: Any, width: int) -> dict[str, Callable[[int], None]]:
    """Each has a new model, and takes the given number of steps."""
    import torch
    from accelerate.utils import send_to_device
    from torch import nn
    from torch.optim import optimizer as optimizers

    device, backward = group.device, torch.Tensor.backward
    batch = {"inputs": torch.randn(32, 256), "targets": torch.randn(32, 256)}

    def trainer(wrap: Any, move: Any, autocast: Any, backward: Any, update: Any) -> Callable[[int], None]:
        model = wrap(nn.Sequential(nn.Linear(256, width), nn.ReLU(), nn.Linear(width, 256)))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

        def steps(count: int) -> None:
            for _ in range(count):
                moved = move(batch)
                with autocast():
                    loss = nn.functional.mse_loss(model(moved["inputs"]), moved["targets"])
                backward(loss)
                update(optimizer)

        return steps

    def without_our_hooks(wrap: Any, move: Any, autocast: Any, backward: Any) -> Callable[[int], None]:
        """`data_parallel` hooks every optimizer in the process, which must not slow down the others."""

        def update(optimizer: Any) -> None:
            optimizer.step()
            optimizer.zero_grad()

        steps = trainer(wrap, move, autocast, backward, update)
        names = ("_global_optimizer_pre_hooks", "_global_optimizer_post_hooks")

        def run(count: int) -> None:
            hooks = {name: vars(optimizers)[name] for name in names}
            vars(optimizers).update({name: {} for name in names})
            steps(count)
            vars(optimizers).update(hooks)

        return run

    def by_hand() -> Callable[[int], None]:
        return without_our_hooks(
            nn.parallel.DistributedDataParallel,
            lambda data: {name: tensor.to("cpu") for name, tensor in data.items()},
            lambda: torch.autocast("cpu", torch.bfloat16),
            backward,
        )

    return {
        "ours": trainer(
            device.data_parallel, device.to, device.autocast, backward, lambda each: device.step(each, zero_grad=True)
        ),
        "torch": by_hand(),
        "torch again": by_hand(),  # Shows the noise.
        "Accelerate": without_our_hooks(
            accelerator.prepare,
            lambda data: send_to_device(data, accelerator.device),
            accelerator.autocast,
            accelerator.backward,
        ),
        "Fabric": without_our_hooks(fabric.setup, fabric.to_device, fabric.autocast, fabric.backward),
    }


def _on_each_rank() -> None:
    from accelerate import Accelerator
    from lightning.fabric import Fabric

    from accelerators import get_device

    with get_device("cpu").init_process_group() as group:
        accelerator = Accelerator(cpu=True, mixed_precision="bf16")
        fabric = Fabric(accelerator="cpu", devices=2, strategy="ddp", precision="bf16-mixed")
        fabric.launch()
        if not accelerator.num_processes == fabric.world_size == 2:
            raise SystemExit("A framework runs alone, so its times would mean nothing.")

        # A slower step would hide our cost, and CPUs differ severalfold in bfloat16.
        width = 512
        for _ in range(4):
            steps = functools.partial(_contenders(group, accelerator, fabric, width)["torch"], _STEPS)
            trial = medians({"": steps}, rounds=40)[""] / _STEPS
            width = max(1, round(width * _STEP_SECONDS / group.all_reduce(trial, "mean") / 32)) * 32

        wall: list[dict[str, float]] = []
        cpu: list[dict[str, float]] = []
        shuffler = random.Random(0)
        for _ in range(_SETS):  # Two copies of a model can differ for where they lie in memory.
            contenders = _contenders(group, accelerator, fabric, width)
            for _ in range(_ROUNDS):
                wall.append({})
                cpu.append({})
                for name in shuffler.sample(list(contenders), len(contenders)):
                    contenders[name](_UNTIMED_STEPS)
                    began, cpu_began = time.perf_counter(), time.thread_time()
                    contenders[name](_STEPS)
                    wall[-1][name] = (time.perf_counter() - began) / _STEPS
                    cpu[-1][name] = (time.thread_time() - cpu_began) / _STEPS
        if group.rank == 0:
            print(json.dumps([wall, cpu]))


if __name__ == "__main__":
    _on_each_rank()

"""Builds Trainers and Fabrics without starting other ranks, and prints what came of each.

The argument is JSON: by name, the `env`, the `strategy`'s options and the framework's `options`.
"""

import json
import os
import signal
import sys
from unittest import mock

import lightning
import torch
from lightning.fabric import plugins as fabric_plugins
from lightning.fabric.accelerators import CPUAccelerator, MPSAccelerator
from lightning.fabric.plugins.environments import LightningEnvironment, SLURMEnvironment
from lightning.pytorch import plugins as trainer_plugins
from lightning.pytorch.accelerators import MPSAccelerator as TrainerMPSAccelerator

from accelerators import AcceleratorError
from accelerators.integrations import fabric as fabric_adapter
from accelerators.integrations import lightning as trainer_adapter

KINDS = {
    "trainer": (lightning.Trainer, trainer_adapter.DeviceStrategy, trainer_plugins),
    "fabric": (lightning.Fabric, fabric_adapter.DeviceStrategy, fabric_plugins),
}


def build(kind, strategy=None, options=None, special=None, name=None):
    framework, strategy_class, plugins = KINDS[kind]
    if special == "other adapter":
        strategy_class = KINDS["fabric" if kind == "trainer" else "trainer"][1]
    options = (options or {}) | {"strategy": name or strategy_class(**strategy or {})}
    if special == "reused":
        framework(**options)
    options |= {
        "accelerator object": lambda: {"accelerator": CPUAccelerator()},
        "environment": lambda: {"plugins": LightningEnvironment()},
        "requeueing": lambda: {"plugins": [SLURMEnvironment(auto_requeue=False, requeue_signal=signal.SIGHUP)]},
        "foreign autocast": lambda: {"plugins": plugins.MixedPrecision("bf16-mixed", "cpu")},
    }.get(special, dict)()
    if special == "mac":
        with (
            mock.patch.object(MPSAccelerator, "is_available", return_value=True),
            mock.patch.object(TrainerMPSAccelerator, "is_available", return_value=True),
        ):
            return framework(**options)
    return framework(**options)


def outcome(kind, env=None, **case):
    with mock.patch.dict(os.environ, env or {}):
        try:
            strategy = build(kind, **case).strategy
        except AcceleratorError as error:
            return {"error": f"{type(error).__name__}: {error}"}
        environment = strategy.cluster_environment
        return {
            "ranks": [strategy.global_rank, strategy.world_size, strategy.local_rank, strategy.node_rank],
            "sampler": strategy.distributed_sampler_kwargs,
            "spawns": not environment.creates_processes_externally,
            "backend": strategy.process_group_backend,
            "requeue": isinstance(environment, SLURMEnvironment)
            and [environment.auto_requeue, environment.requeue_signal.name],
        }


cases = json.loads(sys.argv[1])
results = {name: {kind: outcome(kind, **case) for kind in KINDS} for name, case in cases.items()}
stock = lightning.Fabric(accelerator="cpu", precision="bf16-mixed")
(batch,) = stock.setup_dataloaders(torch.utils.data.DataLoader([1]))
results["stock"] = [type(stock.accelerator).__name__, batch.device.type, stock.to_device(batch).device.type]
print(json.dumps(results))

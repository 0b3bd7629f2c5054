"""The driver behind test_ray.py. Its workers report into files, and the tests judge."""

import json
import os
import signal
import sys
import tempfile
from pathlib import Path

import ray
import ray.data
import ray.train
import torch
from ray.train.torch import TorchTrainer, prepare_model

from accelerators import DTypeError, get_device, is_sharded, load_checkpoint, save_checkpoint
from accelerators.integrations.ray import DeviceConfig
from support.tiny_models import TOKENS, Bigram, weights_of


def loop(run):
    device, context = get_device(), ray.train.get_context()
    was_live = torch.distributed.is_initialized()
    group = device.init_process_group()
    report = {
        "was_live": was_live,
        "device": device.name,
        "ranks": (group.rank, group.world_size),
        "launched_as": group.ranks.rank,
        "ray_ranks": (context.get_world_rank(), context.get_world_size()),
        "physical": device.place(group.ranks).physical,
        "assigned": [each for ids in ray.get_runtime_context().get_accelerator_ids().values() for each in ids],
        "dry_run": device.dry_run,
        "plain": train(device, group, run),
    }
    for framework in run.get("frameworks", ()):
        report[framework] = FRAMEWORKS[framework](run)
    torch.save(report, Path(run["folder"], f"report{group.rank}.pt"))


def train(device, group, run):
    model, first_step, rows = device.to(Bigram(seed=group.rank)), 0, []
    if checkpoint := ray.train.get_checkpoint():
        with checkpoint.as_directory() as folder:
            state = load_checkpoint(Path(folder, "state.pt"))
        model.load_state_dict(state["model"])
        first_step = state["step"] + 1
    replica, optimizer = device.data_parallel(model), torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(first_step, 4):
        if run.get("die") and (step, group.rank, first_step) == (2, 1, 0):
            os.kill(os.getpid(), signal.SIGKILL)
        batch = TOKENS[4 * step : 4 * step + 4][group.rank :: 2]
        rows += batch[:, 0].tolist()
        replica(device.to(batch)).backward()
        device.step(optimizer)
        optimizer.zero_grad()
        if run.get("die") and step == 1:
            with tempfile.TemporaryDirectory() as folder:
                save_checkpoint({"model": model.state_dict(), "step": step}, Path(folder, "state.pt"))
                ray.train.report({}, ray.train.Checkpoint.from_directory(folder) if group.rank == 0 else None)
            ray.train.get_all_reported_checkpoints()  # Waits until Ray has taken note of it.
    return summary(model, rows)


def train_with_ray(run):
    """Written as Ray's own examples are. It does not know this library, but for saving."""
    model, rows = Bigram(), []
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    replica = prepare_model(model)
    loader = ray.train.torch.prepare_data_loader(torch.utils.data.DataLoader(TOKENS, batch_size=2, shuffle=True))
    loader.sampler.set_epoch(1)
    for batch in loader:
        rows += batch.cpu()[:, 0].tolist()
        optimizer.zero_grad()
        replica(batch).backward()
        optimizer.step()
    with tempfile.TemporaryDirectory() as folder:
        save_checkpoint(get_device().full_state_dict(replica), Path(folder, "ray.pt"))
        if ray.train.get_context().get_world_rank() == 0:
            ray.train.report({"batches": len(loader)}, checkpoint=ray.train.Checkpoint.from_directory(folder))
        else:
            ray.train.report({})
    return summary(model, rows) | {"device": ray.train.torch.get_device().type}


def read_ray_data(run):
    """The first batch fits any device, and the second holds an integer above int32."""
    seen = []
    try:
        for batch in ray.train.get_dataset_shard("numbers").iter_torch_batches(batch_size=1):
            seen.append((batch["item"].device.type, batch["item"].item()))
    except DTypeError as error:
        seen.append(str(error))
    return seen


def train_with_lightning(run):
    import lightning

    from accelerators.integrations.lightning import DeviceStrategy

    rows, summaries = [], []

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = Bigram()

        def training_step(self, batch):
            rows.extend(batch.cpu()[:, 0].tolist())
            return self.model(batch)

        def on_train_end(self):
            summaries.append(summary(self.model, rows))

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1)

    trainer = lightning.Trainer(strategy=DeviceStrategy(shard=shard_option(run)), max_epochs=1, barebones=True)
    trainer.fit(Module(), torch.utils.data.DataLoader(TOKENS, batch_size=2))
    return summaries[0]


def train_with_accelerate(run):
    from accelerators.integrations.accelerate import create_accelerator

    accelerator, model, rows = create_accelerator(shard=shard_option(run)), Bigram(), []
    optimizer, loader = torch.optim.SGD(model.parameters(), lr=0.1), torch.utils.data.DataLoader(TOKENS, batch_size=2)
    replica, optimizer, loader = accelerator.prepare(model, optimizer, loader)
    for batch in loader:
        rows += batch.cpu()[:, 0].tolist()
        accelerator.backward(replica(batch))
        optimizer.step()
        optimizer.zero_grad()
    return summary(model, rows)


def train_with_transformers(run):
    from accelerators.integrations.transformers import DeviceArguments, DeviceTrainer

    model, rows = Bigram(), []

    class Trainer(DeviceTrainer):
        def compute_loss(self, model, inputs, **_):
            rows.extend(inputs["tokens"].cpu()[:, 0].tolist())
            return model(inputs["tokens"])

    plain_sgd = {"optim": "sgd", "learning_rate": 0.1, "lr_scheduler_type": "constant", "max_grad_norm": 0}
    epoch = {"num_train_epochs": 1, "per_device_train_batch_size": 2, "save_strategy": "no"}
    args = DeviceArguments(run["folder"], shard=shard_option(run), **plain_sgd, **epoch)
    Trainer(model, args, train_dataset=[{"tokens": row} for row in TOKENS]).train()
    return summary(model, rows)


FRAMEWORKS = {
    "ray": train_with_ray,
    "ray_data": read_ray_data,
    "lightning": train_with_lightning,
    "accelerate": train_with_accelerate,
    "transformers": train_with_transformers,
}


def shard_option(run):
    return run.get("shard", False) and {"blocks": torch.nn.Linear}


def summary(model, rows):
    device, parameters = get_device(), dict(model.named_parameters())
    if sharded := all(map(is_sharded, parameters.values())):
        whole = device.init_process_group().broadcast_object(device.full_state_dict(model))
    weights = {name: whole[name] for name in parameters} if sharded else weights_of(model)
    devices = {each.device.type for each in parameters.values()}
    return {"rows": rows, "weights": weights, "devices": devices, "sharded": sharded}


def fit(name, run):
    folder = Path(sys.argv[1], name)
    folder.mkdir()
    reads_data = "ray_data" in run.get("frameworks", ())
    trainer = TorchTrainer(
        loop,
        train_loop_config=run | {"folder": str(folder)},
        torch_config=DeviceConfig(**run.get("config", {})),
        datasets={"numbers": ray.data.from_items([1, 2**40], override_num_blocks=1)} if reads_data else None,
        dataset_config=ray.train.DataConfig(datasets_to_split=[]),
        scaling_config=ray.train.ScalingConfig(
            num_workers=run.get("workers", 2), resources_per_worker=run.get("needs")
        ),
        run_config=ray.train.RunConfig(
            storage_path=str(folder),
            failure_config=ray.train.FailureConfig(max_failures=int(run.get("die", 0))),
            worker_runtime_env={"env_vars": run.get("env", {})},
        ),
    )
    try:
        (folder / "metrics.json").write_text(json.dumps(trainer.fit().metrics))
    except ray.train.TrainingFailedError as error:
        return str(error)
    finally:
        if cache := run.get("env", {}).get("NEURON_COMPILE_CACHE_URL"):
            graphs = {graph.name: (graph / "model.neff").exists() for graph in Path(cache).glob("*/MODULE_*")}
            (folder / "graphs.json").write_text(json.dumps(graphs))
    return None


# With any TPU, declared or found, a node asks a metadata server about it.
ray.init("local", num_cpus=4, resources={"neuron_cores": 4, "HPU": 4, "TPU": 0}, include_dashboard=False)
# Another job holds the first two of each, so a worker that went by its local rank would take the wrong one.
assert ray.util.placement_group([{"neuron_cores": 2, "HPU": 2}]).wait(300)
errors = {name: fit(name, run) for name, run in json.loads(sys.argv[2]).items()}
ray.shutdown()
Path(sys.argv[1], "errors.json").write_text(json.dumps(errors))

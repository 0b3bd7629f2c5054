"""One rank that uses the Trainer and Fabric in many ways, and reports what it saw.

Arguments: a folder for the results, `devices` and `num_nodes` as JSON, and the scenarios to run.
"""

import json
import signal
import sys
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

sys.path.append(str(Path(__file__).parents[1]))

import lightning
import torch
from lightning.pytorch.callbacks import DeviceStatsMonitor, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from torch.utils.data import DataLoader
from torchmetrics import MeanSquaredError

from accelerators import AcceleratorError, get_device
from accelerators.integrations import fabric as fabric_adapter
from accelerators.integrations.lightning import DeviceStrategy
from support.lightning_model import MAX_NORM, Net, flat_weights, loader, loss_of, optimizer_for

FOLDER, LAYOUT, SCENARIOS = Path(sys.argv[1]), json.loads(sys.argv[2]), sys.argv[3:]
HUGE = 2**40 + 6


class Model(lightning.LightningModule):
    def __init__(self, seed=0):
        super().__init__()
        self.net = Net(seed)
        self.squared_error = MeanSquaredError()
        self.seen, self.facts, self.events = [], {}, []

    def prepare_data(self):
        """Lightning guards this hook with a barrier of its own, on a group that it makes."""

    def configure_optimizers(self):
        return optimizer_for(self)

    def training_step(self, batch, batch_idx):
        self.events.append("train")
        self.seen += batch["index"].tolist()
        logits = self.net(batch["word"])
        self.facts |= {
            "devices": sorted({each.device.type for each in [*self.parameters(), batch["word"]]}),
            "tied": self.net.head.weight is self.net.embed.weight,
            "dtype": str(logits.dtype),
        }
        return loss_of(logits, batch)

    def validation_step(self, batch, batch_idx):
        self.events.append("evaluate")
        self.log("loss", loss_of(self.net(batch["word"]), batch), sync_dist=True, batch_size=len(batch["word"]))
        for reduction in ("sum", "min", "max"):
            value = getattr(batch["index"].float(), reduction)()
            self.log(f"index_{reduction}", value, sync_dist=True, reduce_fx=reduction, batch_size=1)
        self.squared_error.update(batch["index"].float(), torch.zeros_like(batch["index"]).float())
        self.log("squared_error", self.squared_error, batch_size=1)

    test_step = validation_step

    def predict_step(self, batch, batch_idx):
        return dict(zip(batch["index"].tolist(), self.net(batch["word"]).tolist(), strict=True))


class ManualModel(Model):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        optimizer, is_last = self.optimizers(), batch_idx % 2 == 1
        with optimizer.toggle_model(sync_grad=is_last):
            self.manual_backward(super().training_step(batch, batch_idx) / 2)
        if is_last:
            self.clip_gradients(optimizer, MAX_NORM, "norm")
            optimizer.step()
            optimizer.zero_grad()


class EveryStepManualModel(ManualModel):
    def training_step(self, batch, batch_idx):
        optimizer = self.optimizers()
        self.manual_backward(Model.training_step(self, batch, batch_idx))
        self.clip_gradients(optimizer, MAX_NORM, "norm")
        optimizer.step()
        optimizer.zero_grad()


class Recorder(CSVLogger):
    def __init__(self):
        super().__init__(FOLDER)
        self.logged = {}

    def log_metrics(self, metrics, step=None):
        self.logged |= metrics


def make_trainer(**options):
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    usual = {"max_epochs": 1, "enable_model_summary": False, "num_sanity_val_steps": 0, "default_root_dir": FOLDER}
    return lightning.Trainer(strategy=DeviceStrategy(), **LAYOUT | quiet | usual | options)


def make_fabric(**options):
    fabric = lightning.Fabric(strategy=fabric_adapter.DeviceStrategy(), **LAYOUT | options)
    fabric.launch()
    return fabric


def refusal(function, *arguments, **options):
    try:
        function(*arguments, **options)
    except AcceleratorError as error:
        return f"{type(error).__name__}: {error}"
    return None


@contextmanager
def recording_marks(events):
    device = get_device()

    def recording(name):
        original = getattr(device, name)

        def call(*arguments, **options):
            result = original(*arguments, **options)
            events.append(name)
            return result

        return mock.patch.object(device, name, call)

    with recording("mark_step"), recording("step"):
        yield


def init_module():
    """First in its job, so that the other ranks may have yet to start."""
    lightning.seed_everything(5, verbose=False)
    with make_trainer().init_module():
        first = torch.nn.Linear(2, 2).weight
        get_device().manual_seed(5)
        return {"device": first.device.type, "weights": [first.tolist(), torch.nn.Linear(2, 2).weight.tolist()]}


def fit():
    """One epoch, and then a second in a new Trainer and a new model."""
    options = {"accumulate_grad_batches": 2, "gradient_clip_val": MAX_NORM, "enable_checkpointing": True}
    saver, logger = ModelCheckpoint(FOLDER / "trainer", monitor="loss"), Recorder()
    trainer = make_trainer(callbacks=[saver, DeviceStatsMonitor()], logger=logger, log_every_n_steps=1, **options)
    size = 4 // trainer.world_size
    model = Model()
    with recording_marks(model.events):
        trainer.fit(model, loader(size), loader(size))
    resumed = Model(seed=1)
    make_trainer(max_epochs=2, callbacks=ModelCheckpoint(FOLDER / "trainer", monitor="loss"), **options).fit(
        resumed, loader(size), loader(size), ckpt_path=saver.best_model_path
    )
    return model.facts | {
        "rank": trainer.global_rank,
        "name": get_device().name,
        "local_rank": trainer.local_rank,
        "world_size": trainer.world_size,
        "seen": model.seen,
        "events": model.events,
        "weights": flat_weights(model),
        "resumed": {"seen": model.seen + resumed.seen, "weights": flat_weights(resumed)},
        "tied_afterwards": model.net.head.weight is model.net.embed.weight,
        "checkpoint": saver.best_model_path,
        "logged": logger.logged,
        "failed_save": refusal(trainer.save_checkpoint, Path(saver.best_model_path) / "under_a_file.ckpt"),
    }


def evaluate():
    """Each rank starts with other weights."""
    trainer = make_trainer()
    rank = trainer.global_rank
    predictions = trainer.predict(Model(seed=rank), loader(4))
    huge = DataLoader([{"index": HUGE, "word": 0}] * 2)
    return {
        "validate": trainer.validate(Model(seed=rank), loader(4), verbose=False)[0],
        "test": trainer.test(Model(seed=rank), loader(4), verbose=False)[0],
        "predict": {index: logits for batch in predictions for index, logits in batch.items()},
        "huge": refusal(trainer.predict, Model(), huge),
    }


def manual():
    results = {}
    for name, model, size in (("accumulating", ManualModel(), 4), ("plain", EveryStepManualModel(), 8)):
        trainer = make_trainer()
        trainer.fit(model, loader(size // trainer.world_size))
        results[name] = {"seen": model.seen, "weights": flat_weights(model)}
    return results


def lower_the_loss_scale(plugin):
    """The first scale can overflow, and a skipped step would not match the reference."""
    if scaler := getattr(plugin, "scaler", None):
        scaler.load_state_dict(scaler.state_dict() | {"scale": 128.0})


def in_each_precision(train):
    results = {precision: {} for precision in ("bf16-mixed", "16-mixed", "bf16-true", "64-true")}
    for precision, found in results.items():
        found["refusal"] = refusal(train, precision, found)
    return results


def precisions():
    def train(precision, found):
        trainer, model = make_trainer(precision=precision, gradient_clip_val=MAX_NORM), Model()
        lower_the_loss_scale(trainer.precision_plugin)
        trainer.fit(model, loader(8 // trainer.world_size))
        found.update(dtype=model.facts["dtype"], seen=model.seen, weights=flat_weights(model))

    return in_each_precision(train)


def fabric_precisions():
    def train(precision, found):
        fabric, net = make_fabric(precision=precision), Net()
        lower_the_loss_scale(fabric.strategy.precision)
        net.mix.register_forward_hook(lambda module, inputs, output: found.update(dtype=str(output.dtype)))
        model, optimizer = fabric.setup(net, optimizer_for(net))
        found.update(seen=fabric_epoch(fabric, model, optimizer, []), weights=flat_weights(net))

    return in_each_precision(train)


def fabric_epoch(fabric, model, optimizer, events):
    seen = []
    for index, batch in enumerate(fabric.setup_dataloaders(loader(4 // fabric.world_size))):
        events.append("train")
        seen += batch["index"].tolist()
        with fabric.no_backward_sync(model, enabled=index % 2 == 0):
            fabric.backward(loss_of(model(batch["word"]), batch) / 2)
        if index % 2:
            fabric.clip_gradients(model, optimizer, max_norm=MAX_NORM)
            optimizer.step()
            optimizer.zero_grad()
    return seen


def fabric_fit():
    """The optimizers are built before their models move, as in Fabric's own examples."""
    fabric, net, events = make_fabric(), Net(), []
    model, optimizer = fabric.setup(net, optimizer_for(net))
    with recording_marks(events):
        seen = fabric_epoch(fabric, model, optimizer, events)
        for _ in fabric.setup_dataloaders(loader(4)):
            events.append("evaluate")
    path = FOLDER / "fabric" / "last.ckpt"
    fabric.save(path, {"model": model, "optimizer": optimizer, "epoch": 1})

    other = Net(seed=1)
    early_optimizer = optimizer_for(other)
    state = {"model": fabric.setup_module(other), "optimizer": fabric.setup_optimizers(early_optimizer), "epoch": 0}
    fabric.load(path, state)
    seen_later = fabric_epoch(fabric, state["model"], state["optimizer"], [])
    huge = DataLoader([HUGE] * 2)
    return {
        "rank": fabric.global_rank,
        "world_size": fabric.world_size,
        "devices": sorted({each.device.type for each in model.parameters()} | {fabric.device.type}),
        "tied": net.head.weight is net.embed.weight,
        "seen": seen,
        "events": events,
        "weights": flat_weights(model),
        "resumed": {"seen": seen + seen_later, "weights": flat_weights(other)},
        "epoch": state["epoch"],
        "checkpoint": str(path),
        "huge": [
            refusal(list, fabric.setup_dataloaders(huge)),
            refusal(fabric.to_device, torch.tensor([HUGE])),
        ],
        "unmoved": [(str(each.device), each.item()) for each in fabric.setup_dataloaders(huge, move_to_device=False)],
    }


def fabric_collectives():
    fabric = make_fabric()
    rank = fabric.global_rank
    in_place = torch.tensor([1.0 + rank], device=fabric.device)
    fabric.all_reduce(in_place, reduce_op=torch.distributed.ReduceOp.SUM)
    leaf = torch.tensor([1.0 + rank], device=fabric.device, requires_grad=True)
    fabric.all_gather(leaf, sync_grads=True).square().sum().backward()
    with fabric.rank_zero_first():
        was_there = (FOLDER / "first").exists()
        (FOLDER / "first").touch()
    draws = []
    for seed in (5, 5, 6):
        lightning.seed_everything(seed, verbose=False)
        draws.append(torch.rand(2, device=fabric.device).tolist())
    return {
        "in_place": in_place.item(),
        "mean": fabric.all_reduce(rank).item(),
        "exact": fabric.all_reduce(2**24 + rank, reduce_op="sum").item(),
        "gathered": fabric.all_gather({"pair": torch.tensor([rank, 7])})["pair"].tolist(),
        "gradient": leaf.grad.item(),
        "broadcast": fabric.broadcast({"from": rank}, src=fabric.world_size - 1),
        "any": fabric.strategy.reduce_boolean_decision(rank == 0, all=False),
        "all": fabric.strategy.reduce_boolean_decision(rank == 0),
        "was_there": was_there,
        "draws": draws,
    }


def sigterm():
    """Only the last rank is signalled, during its first batch."""

    class Signalled(Model):
        def on_train_batch_start(self, batch, batch_idx):
            if self.global_rank == self.trainer.world_size - 1:
                signal.raise_signal(signal.SIGTERM)

    model = Signalled()
    try:
        make_trainer().fit(model, loader(1))
    except SystemExit as error:
        return {"exit": type(error).__name__, "batches": len(model.seen)}
    return {"exit": None}


report = {name: globals()[name]() for name in SCENARIOS}
last = make_fabric()
(FOLDER / f"report{last.global_rank}.json").write_text(json.dumps(report))
last.barrier()  # Lightning does not wait for the processes that it started.

"""What users do inside a LightningModule and around it, replicated and sharded, against one plain CPU process."""

import copy
import functools
import signal
from unittest import mock

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from accelerators import ArgumentError, CheckpointError, Checkpoints, DTypeError, UnsupportedError, get_device
from support.lightning_runs import lightning_jobs
from support.ranks import PRESETS

pytestmark = pytest.mark.frameworks

SHARDING = [preset for preset in PRESETS if preset != "gaudi2-lazy"]
DATA = torch.randn(3, 8, 3, generator=torch.Generator().manual_seed(0))
RATE = 0.1


def on(*presets, full=SHARDING, **options):
    """Run the test's body on every rank."""

    def decorate(function):
        def test(job, tmp_path):
            job.run(test, folder=tmp_path)

        test.__name__ = test.__qualname__ = function.__name__
        test.on_rank = function
        return pytest.mark.parametrize("job", lightning_jobs(*presets, full=full, **options))(test)

    return decorate


class Net(nn.Module):
    """It has a parameter of its own and a scalar, and uses its head twice."""

    def __init__(self, norm=False):
        super().__init__()
        self.blocks = nn.Sequential(nn.Linear(3, 5), nn.BatchNorm1d(5) if norm else nn.Tanh(), nn.Linear(5, 3))
        self.head, self.scale = nn.Linear(3, 3), nn.Parameter(torch.tensor(1.0))
        self.shift = nn.Parameter(torch.zeros(3))
        generator = torch.Generator().manual_seed(0)
        for parameter in self.parameters():
            parameter.data = torch.randn(parameter.shape, generator=generator) / 2

    def forward(self, rows):
        return self.head(self.blocks(rows)) * self.scale

    def loss(self, rows):
        return (self(rows) + self.head(self.shift) - rows).square().mean()


def by_hand(model, clip=lambda parameters: None):
    get_device().init_process_group()  # Autograd knows only the devices that had started at the first backward pass.
    optimizer = torch.optim.SGD(model.parameters(), RATE, momentum=0.5)
    for rows in DATA:
        model.loss(rows).backward()
        clip(model.parameters())
        optimizer.step()
        optimizer.zero_grad()
    return model


def lightning_module(base=Net, **options):
    import lightning

    class Module(base, lightning.LightningModule):
        rate = RATE

        def training_step(self, batch):
            return self.loss(batch)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), self.rate, momentum=0.5)

        def train_dataloader(self):
            return DataLoader([rows.chunk(self.trainer.world_size)[self.global_rank] for rows in DATA], None)

    return Module(**options)


def make_trainer(shard=True, **options):
    import lightning

    from accelerators.integrations.lightning import DeviceStrategy
    from support.lightning_llama import QUIET

    usual = {"max_epochs": 1, "use_distributed_sampler": False, "enable_checkpointing": False}
    return lightning.Trainer(strategy=DeviceStrategy(shard=shard), **QUIET | usual | options)


def assert_same_weights(model, reference, tolerance=1e-5):
    if state := get_device().full_state_dict(model):
        torch.testing.assert_close(state, reference.state_dict(), atol=tolerance, rtol=0, check_dtype=False)


@on("cpu", "trn1-xla")
def test_a_sharded_step_may_call_the_module_and_then_its_parts(folder):
    model = lightning_module()
    make_trainer(gradient_clip_val=0.2).fit(model)
    reference = by_hand(Net(), lambda parameters: nn.utils.clip_grad_norm_(parameters, 0.2))
    assert_same_weights(model, reference)
    with torch.no_grad():
        torch.testing.assert_close(model(get_device().to(DATA[0])).cpu(), reference(DATA[0]))


@on("cpu")
def test_shards_are_clipped_by_value_and_by_other_norms(folder):
    from support.lightning_llama import make_fabric

    reference = by_hand(Net(), lambda parameters: nn.utils.clip_grad_value_(parameters, 0.05))
    model = lightning_module()
    make_trainer(gradient_clip_val=0.05, gradient_clip_algorithm="value").fit(model)
    assert_same_weights(model, reference)

    for options, clip in (
        ({"clip_val": 0.05}, lambda parameters: nn.utils.clip_grad_value_(parameters, 0.05)),
        ({"max_norm": 0.05, "norm_type": "inf"}, lambda parameters: nn.utils.clip_grad_norm_(parameters, 0.05, "inf")),
        ({"max_norm": 0.05, "norm_type": 1}, lambda parameters: nn.utils.clip_grad_norm_(parameters, 0.05, 1)),
    ):
        fabric, net = make_fabric(), Net()
        model, optimizer = fabric.setup(net, torch.optim.SGD(net.parameters(), RATE, momentum=0.5))
        model.mark_forward_method("loss")
        for rows in DATA:
            fabric.backward(model.loss(fabric.to_device(rows.chunk(fabric.world_size)[fabric.global_rank])))
            fabric.clip_gradients(model, optimizer, **options)
            optimizer.step()
            optimizer.zero_grad()
        assert_same_weights(model, by_hand(Net(), clip))


class Adversaries(nn.Module):
    def __init__(self):
        super().__init__()
        self.maker, self.judge = Net(), Net()

    def turns(self, rows):
        yield lambda: self.judge(self.maker(rows)).square().mean()
        yield lambda: (self.judge(self.maker(rows).detach()) - self.judge(rows) - 1).square().mean()

    def make_optimizers(self):
        return [torch.optim.SGD(each.parameters(), RATE) for each in (self.maker, self.judge)]


@on("cpu")
def test_manual_optimization_steps_two_sharded_networks_in_turn(folder):
    def training_step(self, batch):
        for optimizer, loss in zip(self.optimizers(), self.turns(batch), strict=True):
            with optimizer.toggle_model():
                optimizer.zero_grad()
                self.manual_backward(loss())
                optimizer.step()

    model, reference = lightning_module(Adversaries), Adversaries()
    type(model).training_step, type(model).configure_optimizers = training_step, Adversaries.make_optimizers
    model.automatic_optimization = False
    make_trainer().fit(model)
    for rows in DATA:
        for optimizer, loss in zip(reference.make_optimizers(), reference.turns(rows), strict=True):
            optimizer.zero_grad()
            loss().backward()
            optimizer.step()
    assert_same_weights(model, reference)


@on("cpu", full=PRESETS)
def test_sync_batchnorm_takes_the_statistics_of_all_ranks(folder):
    reference = by_hand(Net(norm=True))
    for shard in {False, "shard" in get_device().capabilities}:
        model = lightning_module(norm=True)
        make_trainer(shard, sync_batchnorm=True).fit(model)
        assert_same_weights(model, reference, 1e-4)
        if not shard:  # Afterwards it is each rank's own again.
            rows = DATA[get_device().init_process_group().rank % 3]
            torch.testing.assert_close(model(rows), copy.deepcopy(reference)(rows), atol=1e-3, rtol=0)


@on(full=["cpu", *SHARDING])
def test_a_sharded_run_in_each_precision(folder):
    cases = [({}, "bf16-mixed"), ({}, "bf16-true"), ({"dtype": " BFloat16"}, "32-true")]
    for shard, precision in cases + [({}, "16-mixed")] * (get_device().device_type != "xla"):
        model, dtypes = lightning_module(), set()
        model.head.register_forward_hook(lambda *passed, dtypes=dtypes: dtypes.add(passed[2].dtype))
        trainer = make_trainer(shard, precision=precision)
        if scaler := getattr(trainer.precision_plugin, "scaler", None):
            scaler.load_state_dict(scaler.state_dict() | {"scale": 128.0})
        trainer.fit(model)
        assert dtypes == {torch.float16 if precision == "16-mixed" else torch.bfloat16}
        assert_same_weights(model, by_hand(Net()), 0.03)


@on("cpu", full=["gaudi3-eager", "trn2-native"])
def test_an_overflow_in_one_shard_skips_the_step_on_all_ranks(folder):
    def on_after_backward(self):
        if self.global_rank == 1:
            self.head.weight.grad.to_local().fill_(torch.inf)

    model = lightning_module()
    type(model).on_after_backward = on_after_backward
    trainer = make_trainer(precision="16-mixed")
    trainer.precision_plugin.scaler.load_state_dict(trainer.precision_plugin.scaler.state_dict() | {"scale": 8.0})
    trainer.fit(model)
    assert trainer.precision_plugin.scaler.get_scale() == 1
    assert_same_weights(model, Net(), 0)


@on("cpu")
def test_the_learning_rate_finder_leaves_the_weights_as_they_were(folder):
    from lightning.pytorch.tuner import Tuner

    for shard in (False, True):
        model, trainer = lightning_module(), make_trainer(shard, default_root_dir=folder, max_epochs=9)
        found = Tuner(trainer).lr_find(model, num_training=6, update_attr=False)
        assert len(found.results["loss"]) == 6
        assert_same_weights(model, Net(), 0)
        make_trainer(shard).fit(model)
        assert_same_weights(model, by_hand(Net()))


@on("cpu")
def test_metrics_of_a_sharded_module_cover_all_ranks(folder):
    from torchmetrics import MeanMetric

    def test_step(self, batch):
        self.mean.update(self(batch).mean())
        self.log("mean", self.mean)

    model = lightning_module()
    model.mean, type(model).test_step = MeanMetric(), test_step
    type(model).test_dataloader = type(model).train_dataloader
    (found,) = make_trainer().test(model, verbose=False)
    assert found["mean"] == pytest.approx(Net()(DATA).mean().item(), abs=1e-5)


@on("cpu", full=())
def test_mistakes_with_a_sharded_module_name_their_remedy(folder):
    from lightning.pytorch.callbacks import StochasticWeightAveraging

    with pytest.raises(UnsupportedError, match="StochasticWeightAveraging averages into a whole copy"):
        make_trainer(callbacks=StochasticWeightAveraging(0.1)).fit(lightning_module())

    model, trainer = lightning_module(), make_trainer()
    trainer.fit(model)
    trainer.save_checkpoint(folder / "net.ckpt")
    model.head = nn.Linear(3, 3)
    with pytest.raises(ArgumentError, match="head was created after an earlier run had sharded"):
        make_trainer(False).fit(model)

    model = lightning_module()
    model.head = nn.Linear(3, 4)
    with pytest.raises((CheckpointError, RuntimeError), match=r"head\.weight"):
        make_trainer().fit(model, ckpt_path=folder / "net.ckpt")

    model = lightning_module()
    model.blocks = get_device().shard(model.blocks)
    with pytest.raises(ArgumentError, match="Leave the sharding to the strategy"):
        make_trainer(False).fit(model)


@on("cpu", full=())
def test_slurms_signal_saves_a_sharded_run_between_batches(folder):
    from lightning.pytorch.plugins.environments import SLURMEnvironment

    def training_step(self, batch):
        if self.global_rank == 1 and self.global_step == 0:
            signal.raise_signal(signal.SIGUSR1)
        return self.loss(batch)

    model = lightning_module()
    type(model).training_step = training_step
    with (
        mock.patch("lightning.pytorch.trainer.connectors.signal_connector.call", return_value=0) as call,
        mock.patch.dict("os.environ", SLURM_JOB_ID="7"),
    ):
        trainer = make_trainer(plugins=SLURMEnvironment(), default_root_dir=folder)
        trainer.fit(model)
    assert call.call_args_list == [mock.call(["scontrol", "requeue", "7"])] * trainer.is_global_zero
    assert torch.load(folder / "hpc_ckpt_1.ckpt")["global_step"] == 1
    assert_same_weights(model, by_hand(Net()))


@on("cpu")
def test_fabric_shards_the_state_that_an_optimizer_already_has(folder):
    from support.lightning_llama import make_fabric

    def step(model, optimizer, rows):
        model(rows).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()

    fabric, nets = make_fabric(), [Net(), Net()]
    optimizers = [torch.optim.Adagrad(net.parameters(), RATE) for net in nets]
    for net, optimizer in zip(nets, optimizers, strict=True):
        step(net, optimizer, DATA[0])
    model, optimizer = fabric.setup(nets[0], optimizers[0])
    state, checkpoints = {"model": model, "optimizer": optimizer}, Checkpoints(folder / "run")
    checkpoints.save(state, 1)
    fabric.save(folder / "last.ckpt", state)
    step(nets[1], optimizers[1], DATA[1])
    for restore in (dict, lambda: checkpoints.restore(state), lambda: fabric.load(folder / "last.ckpt", state)):
        restore()
        step(model, optimizer, fabric.to_device(DATA[1]))
        assert_same_weights(model, nets[1])


@on("cpu", full=())
def test_ranks_outside_the_mesh_get_the_same_batches(folder):
    from torchmetrics import SumMetric

    from support.lightning_llama import make_fabric

    mesh = get_device().init_process_group().mesh(data=1, tensor=2)
    fabric = make_fabric({"mesh": mesh["data"]})
    assert [batch.item() for batch in fabric.setup_dataloaders(DataLoader(range(4)))] == [0, 1, 2, 3]
    (total := SumMetric()).update(6)
    assert total.compute() == make_trainer({"mesh": mesh["data"]}).strategy.reduce(6, reduce_op="sum") == 6


HUGE = 2**40 + 1
ODD = 2**24 + 1  # float32 cannot hold it.


def counter(count, **options):
    from torchmetrics import Metric

    class Counter(Metric):
        def __init__(self):
            super().__init__(**options)
            self.add_state("total", torch.tensor(0), dist_reduce_fx="sum")

        def update(self, count):
            self.total += count

        def compute(self):
            return self.total

    (metric := get_device().to(Counter())).update(count)
    return metric


@on("gaudi2-lazy", "trn1-xla", full=["cpu", "trn2-native"])
def test_fabric_combines_large_integers_exactly(folder):
    import numpy

    from support.lightning_llama import make_fabric

    fabric = make_fabric(False)
    rank = fabric.global_rank
    assert fabric.all_reduce(2**31 - 1, reduce_op="sum").item() == 2**32 - 2
    for large in (HUGE + rank, numpy.int64(HUGE + rank), numpy.array(HUGE + rank), torch.tensor(HUGE + rank)):
        assert fabric.all_gather({"count": large})["count"].tolist() == [HUGE, HUGE + 1]
        assert fabric.all_reduce(large, reduce_op="sum").item() == 2 * HUGE + 1
    small = fabric.all_reduce([rank, 0.5, True], reduce_op="sum")
    assert [(each.item(), each.device.type) for each in small] == [(each, fabric.device.type) for each in (1, 1.0, 2)]
    assert counter(ODD + rank).compute().item() == 2 * ODD + 1


@on("gaudi2-lazy", "trn1-xla", full=["cpu", "trn2-native"])
def test_a_module_gathers_large_integers_exactly(folder):
    def on_train_end(self):
        gathered = self.all_gather([HUGE + self.global_rank, torch.tensor([HUGE]), self.global_rank])
        assert [each.tolist() for each in gathered] == [[HUGE, HUGE + 1], [[HUGE], [HUGE]], [0, 1]]
        assert gathered[2].device.type == get_device().device_type
        assert counter(ODD + self.global_rank).compute().item() == 2 * ODD + 1  # A metric outside the module.

    model = lightning_module()
    type(model).on_train_end = on_train_end
    make_trainer(False).fit(model)
    assert model.all_gather(0.5).is_cpu  # As the module is, after a run.


@on("gaudi2-lazy", full=())
def test_an_overridden_transfer_keeps_the_range_check_of_its_base(folder):
    def transfer_batch_to_device(self, batch, device, dataloader_idx):
        return super(type(self), self).transfer_batch_to_device(batch + 1, device, dataloader_idx)

    model = lightning_module()
    type(model).transfer_batch_to_device = transfer_batch_to_device
    with pytest.raises(DTypeError, match=f"holds {HUGE + 1}"):
        make_trainer(False).predict(model, DataLoader([HUGE]))


@on("gaudi2-lazy", full=["cpu", "trn2-native", "trn1-xla"], world_size=4)
def test_collectives_on_a_subgroup_are_exact(folder):
    from torchmetrics import CatMetric

    from support.lightning_llama import make_fabric

    fabric = make_fabric(False)
    pair, rank = divmod(fabric.global_rank, 2)
    part = get_device().init_process_group().split(pair).process_group
    base = ODD + 2 * pair
    expected = {"sum": 2 * base + 1, "min": base, "max": base + 1}
    for op, value in expected.items():
        assert fabric.all_reduce(fabric.to_device(torch.tensor(base + rank)), part, op).item() == value
    assert fabric.all_reduce(-HUGE - pair, part, "sum").item() == -2 * (HUGE + pair)
    assert fabric.all_gather(HUGE + pair + rank, part).tolist() == [HUGE + pair, HUGE + pair + 1]
    for own in (pair + rank, float(pair + rank), torch.tensor(pair + rank, dtype=torch.bfloat16)):
        assert fabric.all_reduce(own, part).item() == pair + 0.5
    leaf = torch.tensor([1.0 + rank], device=fabric.device, requires_grad=True)
    fabric.all_gather(leaf, part, sync_grads=True).square().sum().backward()
    assert leaf.grad.item() == 4 * (1 + rank)
    assert counter(base + rank, process_group=part).compute().item() == 2 * base + 1
    (joined := CatMetric(process_group=part).to(fabric.device)).update(fabric.to_device(torch.full([1 + rank], pair)))
    assert joined.compute().tolist() == [pair] * 3


def tune_on_one_device(folder):
    import lightning
    from lightning.pytorch.tuner import Tuner

    import accelerators.integrations.fabric  # noqa: F401

    def train_dataloader(self):
        return DataLoader(DATA.flatten(0, 1), self.batch_size)

    sizes = []
    for shard in (False, True):
        model = lightning_module()
        model.batch_size, type(model).train_dataloader = 2, train_dataloader
        trainer = make_trainer(shard, default_root_dir=folder, use_distributed_sampler=True)
        sizes.append(Tuner(trainer).scale_batch_size(model, max_trials=2))
        assert_same_weights(model, Net(), 0)
    fabric = lightning.Fabric(strategy="accelerators")  # Without launch(), as under Fabric's own single device.
    assert fabric.setup(Net()).head.weight.device == get_device().torch_device
    assert fabric.all_reduce(3).item() == 3
    return sizes


@pytest.mark.parametrize("job", lightning_jobs("cpu", full=["gaudi2-lazy", "trn2-native", "trn1-xla"], world_size=1))
def test_one_device_does_not_count_as_distributed(job, tmp_path):
    (sizes,) = job.run(tune_on_one_device, folder=tmp_path)
    assert sizes in ([4, 4], [8, 8])  # Earlier releases double it once more after the last trial.


def build_early(kind):
    """Before anything else has used the device."""
    import lightning

    from accelerators.integrations.fabric import DeviceStrategy

    if kind == "fabric":
        fabric = lightning.Fabric(strategy=DeviceStrategy())
        with fabric.init_tensor():
            tensor = torch.ones(1)
        fabric.launch()
        with fabric.init_module():
            layer = nn.Linear(2, 2)
        assert fabric.all_reduce(tensor, reduce_op="sum").item() == fabric.world_size
        return layer.weight.device.type
    trainer = make_trainer(False)
    with trainer.init_module():
        layer = nn.Linear(2, 2)
    model = lightning_module()
    trainer.fit(model)
    assert_same_weights(model, by_hand(Net()))
    return layer.weight.device.type


@pytest.mark.parametrize("kind", ["trainer", pytest.param("fabric", marks=pytest.mark.full)])
@pytest.mark.parametrize("job", lightning_jobs("trn2-native", full=PRESETS, fresh=True))
def test_init_module_builds_on_the_device_before_the_run(job, kind):
    types = {"gaudi2-lazy": "hpu", "gaudi3-eager": "hpu", "trn2-native": "neuron", "tpu-v6e-native": "tpu"}
    assert set(job.run(build_early, kind=kind)) == {types.get(job.preset, "xla")}


@on("cpu", full=())
def test_the_strategy_keeps_lightning_s_contracts(folder):
    from lightning.pytorch.accelerators import CPUAccelerator

    class ByKeyword(torch.optim.SGD):
        def step(self, **options):
            return super().step(options["closure"])

    model = lightning_module()
    model.configure_optimizers = lambda: ByKeyword(model.parameters(), RATE, momentum=0.5)
    with pytest.raises(FileNotFoundError, match=r"absent\.ckpt") as missing:
        make_trainer(shard=False).fit(model, ckpt_path=folder / "absent.ckpt")
    assert isinstance(missing.value, CheckpointError)
    (trainer := make_trainer(shard=False)).fit(model)
    assert_same_weights(model, by_hand(Net()))
    cpu = torch.device("cpu")
    assert CPUAccelerator().get_device_stats(cpu).keys() <= trainer.accelerator.get_device_stats(cpu).keys()


@on("gaudi2-lazy", full=())
def test_load_from_checkpoint_works_where_the_vendor_replaces_torch_load(folder):
    (trainer := make_trainer(shard=False)).fit(model := lightning_module())
    trainer.save_checkpoint(folder / "last.ckpt")
    torch.testing.assert_close(type(model).load_from_checkpoint(folder / "last.ckpt").state_dict(), model.state_dict())


@on("cpu", "trn1-xla")
def test_a_manual_step_may_use_the_module_s_own_parameters(folder):
    def training_step(self, batch):
        self.manual_backward(self.loss(batch))
        self.optimizers().step()
        self.optimizers().zero_grad()

    model = lightning_module()
    model.automatic_optimization, type(model).training_step = False, training_step
    make_trainer().fit(model)
    assert_same_weights(model, by_hand(Net()))


@on("gaudi2-lazy", full=["cpu", "trn1-xla"])
def test_replicas_may_accumulate_in_a_closure_or_under_a_loss_scale(folder):
    from support.lightning_llama import make_fabric

    def train(owner, optimizer, rows, backward, no_sync, with_closure):
        def closure():
            first, second = rows.chunk(2)
            with no_sync():
                backward(owner(first) / 2)
            backward(loss := owner(second) / 2)
            return loss

        optimizer.zero_grad()
        if with_closure:
            optimizer.step(closure=closure)
        else:
            closure()
            optimizer.step()

    class Loss(Net):
        def forward(self, rows):
            return (super().forward(rows) + self.head(self.shift) - rows).square().mean()

        loss = forward

    def training_step(self, batch):
        optimizer = self.optimizers()
        train(self, optimizer, batch, self.manual_backward, lambda: optimizer.toggle_model(False), with_closure)

    reference = by_hand(Net())
    for precision in ["32-true", *["16-mixed"] * (get_device().device_type != "xla")]:
        with_closure, tolerance = (True, 1e-5) if precision == "32-true" else (False, 0.01)
        module = lightning_module(Loss)
        module.automatic_optimization, type(module).training_step = False, training_step
        trainer, fabric = make_trainer(False, precision=precision), make_fabric(False, precision=precision)
        for plugin in () if with_closure else (trainer.precision_plugin, fabric.strategy.precision):
            plugin.scaler.load_state_dict(plugin.scaler.state_dict() | {"scale": 128.0})
        trainer.fit(module)
        assert_same_weights(module, reference, tolerance)

        model, optimizer = fabric.setup(net := Loss(), torch.optim.SGD(net.parameters(), RATE, momentum=0.5))
        no_sync = functools.partial(fabric.no_backward_sync, model)
        for rows in DATA:
            own = fabric.to_device(rows.chunk(2)[fabric.global_rank])
            train(model, optimizer, own, fabric.backward, no_sync, with_closure)
        assert_same_weights(net, reference, tolerance)


@on("cpu", full=())
def test_data_that_differs_between_the_ranks_is_not_split_again(folder):
    from support.lightning_llama import make_fabric

    own = DataLoader(DATA[get_device().init_process_group().rank], batch_size=2)
    for split in (
        lambda: make_trainer(False, use_distributed_sampler=True).fit(lightning_module(), own),
        lambda: make_fabric().setup_dataloaders(own),
    ):
        with pytest.raises(ArgumentError, match=r"different data.*use_distributed_sampler=False"):
            split()
    assert len(make_fabric().setup_dataloaders(own, use_distributed_sampler=False)) == 4

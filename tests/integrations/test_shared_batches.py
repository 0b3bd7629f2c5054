"""`tensor` and `context` in each adapter's `shard`: ranks that run one batch together get it, and count it, once."""

import pytest
import torch
from torch.utils.data import DataLoader

from accelerators import ArgumentError, get_device
from support.ranks import jobs
from support.trainers import (
    OPTIONS,
    TOKENS,
    assert_like_reference,
    assert_same_weights,
    build,
    history,
    llama,
    reference,
    rows,
    saved_weights,
)

pytestmark = [pytest.mark.frameworks, pytest.mark.xdist_group("shared batches")]

four_ranks = pytest.mark.parametrize("job", jobs("cpu", world_size=4, **OPTIONS))
# The model has one key-value head, so its attention stays whole.
PLAN = {f"layers.*.mlp.{name}_proj": "rowwise" if name == "down" else "colwise" for name in ("gate", "up", "down")}
each_kind = pytest.mark.parametrize(
    "shard",
    [
        pytest.param({"tensor": 2, "plan": PLAN}, id="tensor"),
        pytest.param({"context": 2}, id="context", marks=pytest.mark.full),
    ],
)


def sgd_steps(model, optimizer, batches, backward=torch.Tensor.backward):
    for batch in batches:
        backward(model(input_ids=batch, labels=batch).loss)
        optimizer.step()
        optimizer.zero_grad()


def assert_like_one_process(weights):
    """Of two updates with four rows each."""
    plain = llama()
    sgd_steps(plain, torch.optim.SGD(plain.parameters(), 0.1), TOKENS[:8].split(4))
    if weights:
        assert_same_weights({name.removeprefix("net."): each for name, each in weights.items()}, plain.state_dict())


def with_trainer(folder, shard):
    trainer = build(folder, world_size=2, shard=shard, include_num_input_tokens_seen=True)
    assert trainer.get_total_train_batch_size(trainer.args) == 8
    trainer.train()
    assert trainer.state.num_input_tokens_seen == 5 * 8 * TOKENS.shape[1]
    predicted = trainer.predict(rows(7))
    trainer.save_model()
    logits, labels = torch.tensor(predicted.predictions), torch.tensor(predicted.label_ids)
    return {"weights": saved_weights(folder), "history": history(trainer), "logits": logits, "labels": labels}


@four_ranks
@each_kind
def test_the_transformers_trainer(job, shard, tmp_path, tmp_path_factory):
    for report in job.run(with_trainer, folder=tmp_path, shard=shard):
        assert_like_reference(report, reference(tmp_path_factory))


def with_accelerate(shard):
    from accelerate.state import AcceleratorState

    from accelerators.integrations.accelerate import create_accelerator

    AcceleratorState._reset_state()
    with pytest.raises(ArgumentError, match="tensor=3 and context=1"):
        create_accelerator(shard={"tensor": 3})
    accelerator, net = create_accelerator(shard=shard), llama()
    parts = net, torch.optim.SGD(net.parameters(), 0.1), DataLoader(TOKENS[:8], 2), DataLoader(range(7), 2)
    model, optimizer, loader, numbers = accelerator.prepare(*parts)
    sgd_steps(model, optimizer, loader, accelerator.backward)
    assert_like_one_process(accelerator.get_state_dict(model))
    assert [each for batch in numbers for each in accelerator.gather_for_metrics(batch).tolist()] == [*range(7)]
    assert [each for batch in numbers for each in accelerator.gather_for_metrics(batch.tolist())] == [*range(7)]


def with_lightning(shard):
    import lightning
    from torchmetrics import SumMetric

    from accelerators.integrations.lightning import DeviceStrategy
    from support.lightning_llama import QUIET

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net, self.seen = llama(), SumMetric()

        def training_step(self, batch):
            self.seen.update(len(batch))
            self.log("seen", self.seen, on_step=False, on_epoch=True)
            self.log("rows", float(len(batch)), on_step=False, on_epoch=True, reduce_fx="sum", sync_dist=True)
            return self.net(input_ids=batch, labels=batch).loss

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    loader = DataLoader(TOKENS[:8], 2, sampler=range(8))
    options = QUIET | {"max_epochs": 1, "enable_checkpointing": False, "overfit_batches": 2, "limit_val_batches": 0}
    (trainer := lightning.Trainer(strategy=DeviceStrategy(shard=shard), **options)).fit(module := Module(), loader)
    assert trainer.callback_metrics["seen"] == trainer.callback_metrics["rows"] == 8
    assert_like_one_process(get_device().full_state_dict(module))


def with_fabric(shard):
    import lightning
    from torchmetrics import SumMetric

    from accelerators.integrations.fabric import DeviceStrategy

    (fabric := lightning.Fabric(strategy=DeviceStrategy(shard=shard))).launch()
    net = llama()
    model, optimizer = fabric.setup(net, torch.optim.SGD(net.parameters(), 0.1))
    sgd_steps(model, optimizer, fabric.setup_dataloaders(DataLoader(TOKENS[:8], 2)), fabric.backward)
    seen = SumMetric().to(fabric.device)
    for batch in fabric.setup_dataloaders(DataLoader(TOKENS[:8], 2)):
        seen.update(len(batch))
    assert seen.compute().item() == 8
    assert_like_one_process(get_device().full_state_dict(net))


@four_ranks
@each_kind
@pytest.mark.parametrize("train", [with_accelerate, with_lightning, with_fabric])
def test_the_other_adapters(job, shard, train):
    job.run(train, shard=shard)

"""Gradual unfreezing through each adapter reaches the weights of one CPU process."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader

from support.ranks import on_ranks

pytestmark = pytest.mark.frameworks

OTHERS = ["trn2-native", "trn1-xla"]
with_lightning = on_ranks("cpu", full=OTHERS, preload="lightning")
with_hugging_face = on_ranks("cpu", full=OTHERS, preload="transformers")

RATE, EPOCHS = 0.3, 3
DATA = torch.linspace(-1, 1, 12).view(4, 3)  # One step of two rows for each of two ranks.


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.body, self.head = nn.Linear(3, 3).requires_grad_(False), nn.Linear(3, 1)

    def forward(self, rows):
        return {"loss": (self.head(self.body(rows).tanh()) - 1).square().mean()}


def assert_thawed_after_the_first_epoch(net):
    expected = Net()
    optimizer = torch.optim.SGD(expected.parameters(), lr=RATE)
    for _ in range(EPOCHS):
        expected(DATA)["loss"].backward()
        optimizer.step()
        optimizer.zero_grad()
        expected.requires_grad_()
    assert not torch.allclose(expected.body.weight, Net().body.weight, atol=1e-3)
    assert_close(dict(net.named_parameters()), dict(expected.named_parameters()), check_device=False)


@with_lightning
@pytest.mark.parametrize("manual", [False, True], ids=["BaseFinetuning", "inside a manual step"])
def test_lightning(group, manual):
    import lightning
    from lightning.pytorch.callbacks import BaseFinetuning

    from accelerators.integrations.lightning import DeviceStrategy

    class Finetuning(BaseFinetuning):
        def freeze_before_training(self, module):
            self.freeze(module.net.body)

        def finetune_function(self, module, epoch, optimizer):
            if epoch == 1:
                self.unfreeze_and_add_param_group(module.net.body, optimizer, lr=RATE)

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net, self.automatic_optimization = Net(), not manual

        def training_step(self, rows):
            if not manual:
                return self.net(rows)
            self.net.body.requires_grad_(self.current_epoch > 0)
            self.optimizers().zero_grad()
            self.manual_backward(self.net(rows)["loss"])
            self.optimizers().step()
            return None

        def configure_optimizers(self):
            return torch.optim.SGD((self.net if manual else self.net.head).parameters(), lr=RATE)

    model, callbacks = Model(), [] if manual else [Finetuning()]
    trainer = lightning.Trainer(strategy=DeviceStrategy(), max_epochs=EPOCHS, callbacks=callbacks, barebones=True)
    trainer.fit(model, DataLoader(DATA, batch_size=2))
    assert_thawed_after_the_first_epoch(model.net)


@with_lightning
def test_fabric(group):
    import lightning

    from accelerators.integrations.fabric import DeviceStrategy

    fabric, net = lightning.Fabric(strategy=DeviceStrategy()), Net()
    fabric.launch()
    model, optimizer = fabric.setup(net, torch.optim.SGD(net.parameters(), lr=RATE))
    for _ in range(EPOCHS):
        fabric.backward(model(fabric.to_device(DATA.chunk(2)[group.rank]))["loss"])
        optimizer.step()
        optimizer.zero_grad()
        net.requires_grad_()
    assert_thawed_after_the_first_epoch(net)


@with_hugging_face
@pytest.mark.parametrize("apart", [False, True], ids=["one model", "a wholly frozen model beside it"])
def test_accelerate(device, group, apart):
    from accelerators.integrations.accelerate import create_accelerator

    accelerator, net = create_accelerator(gradient_accumulation_steps=2), Net()
    *models, optimizer = accelerator.prepare(
        *(net.children() if apart else [net]), torch.optim.SGD(net.parameters(), lr=RATE)
    )
    assert (models[0] is net.body) == apart
    for _ in range(EPOCHS):
        for row in device.to(DATA.chunk(2)[group.rank]):
            with accelerator.accumulate(*models):
                loss = (models[1](models[0](row).tanh()) - 1).square().mean() if apart else models[0](row)["loss"]
                accelerator.backward(loss)
                optimizer.step()
                optimizer.zero_grad()
        net.requires_grad_()
    assert_thawed_after_the_first_epoch(net)


@with_hugging_face
def test_transformers(group, tmp_path):
    from transformers import TrainerCallback

    from accelerators.integrations.transformers import DeviceArguments, DeviceTrainer

    class Thaw(TrainerCallback):
        def on_epoch_end(self, *args, **kwargs):
            net.requires_grad_()

    options = {"lr_scheduler_type": "constant", "max_grad_norm": 0, "save_strategy": "no", "disable_tqdm": True}
    args = DeviceArguments(
        tmp_path, num_train_epochs=EPOCHS, per_device_train_batch_size=2, dataloader_pin_memory=False, **options
    )
    net, data = Net(), [{"rows": row} for row in DATA]
    optimizer = torch.optim.SGD(net.parameters(), lr=RATE)
    DeviceTrainer(net, args, train_dataset=data, callbacks=[Thaw()], optimizers=(optimizer, None)).train()
    assert_thawed_after_the_first_epoch(net)


@on_ranks("cpu", preload="transformers")
def test_each_optimizer_of_one_scaler_knows_that_its_step_was_skipped(group):
    from accelerate.state import AcceleratorState

    from accelerators.integrations.accelerate import create_accelerator

    AcceleratorState._reset_state()
    accelerator, net = create_accelerator(mixed_precision="fp16"), Net().requires_grad_()
    model, *optimizers = accelerator.prepare(net, *(torch.optim.SGD(part.parameters()) for part in net.children()))
    for factor, skipped in ((torch.inf, True), (1e-4, False)):
        accelerator.backward(model(DATA)["loss"] * factor)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
            assert optimizer.step_was_skipped == skipped
    AcceleratorState._reset_state()

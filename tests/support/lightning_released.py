"""The runs that release 0.1 saved in `tests/integrations/stored_lightning`, with Lightning 2.6.6.

To write them, run this file with that release on the path, on two ranks of gaudi2-lazy, with the folder as argument.
"""

import sys
from pathlib import Path

import lightning
import torch

from accelerators.integrations import fabric as fabric_adapter
from accelerators.integrations.lightning import DeviceStrategy
from support.lightning_model import MAX_NORM, Net, loader, loss_of, optimizer_for


class Model(lightning.LightningModule):
    def __init__(self, seed=0):
        super().__init__()
        self.net = Net(seed)

    def training_step(self, batch):
        return loss_of(self.net(batch["word"]), batch)

    def configure_optimizers(self):
        return optimizer_for(self)


def batches(rank, world_size):
    return torch.utils.data.DataLoader(list(loader(8 // world_size))[rank::world_size], None)


def fit(model, epochs, checkpoint=None, precision=None, **options):
    trainer = lightning.Trainer(
        strategy=DeviceStrategy(**options),
        max_epochs=epochs,
        gradient_clip_val=MAX_NORM,
        precision=precision,
        use_distributed_sampler=False,
        barebones=True,
    )
    if precision and not checkpoint:
        scaler = trainer.precision_plugin.scaler
        scaler.load_state_dict(scaler.state_dict() | {"scale": 128.0})
    trainer.fit(model, batches(trainer.global_rank, trainer.world_size), ckpt_path=checkpoint)
    return trainer


def fabric_epoch(net, checkpoint=None, **options):
    fabric = lightning.Fabric(strategy=fabric_adapter.DeviceStrategy(**options))
    fabric.launch()
    model, optimizer = fabric.setup(net, optimizer_for(net))
    state = {"model": model, "optimizer": optimizer}
    if checkpoint:
        fabric.load(checkpoint, state)
    for batch in map(fabric.to_device, batches(fabric.global_rank, fabric.world_size)):
        fabric.backward(loss_of(model(batch["word"]), batch))
        fabric.clip_gradients(model, optimizer, max_norm=MAX_NORM)
        optimizer.step()
        optimizer.zero_grad()
    return fabric, state


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    fit(Model(), 1).save_checkpoint(folder / "trainer.ckpt")
    fit(Model(), 1, precision="16-mixed").save_checkpoint(folder / "trainer-16-mixed.ckpt")
    fabric, state = fabric_epoch(Net())
    fabric.save(folder / "fabric.ckpt", state)
    if fabric.is_global_zero:
        torch.save([DeviceStrategy(timeout=5), fabric_adapter.DeviceStrategy("cpu")], folder / "strategies.pt")

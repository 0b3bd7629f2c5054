"""A stock Llama under the Trainer and under Fabric, trained as by `support.sharding.train`. An epoch is one step."""

import lightning
import torch
from torch.utils.data import DataLoader, DistributedSampler

from accelerators import get_device
from accelerators.integrations import fabric as fabric_adapter
from accelerators.integrations.lightning import DeviceStrategy
from support.sharding import MAX_NORM, MICRO_BATCHES, ROWS, STEPS, TOKENS, llama

PROMPT = TOKENS[0, 0, :2, :3]
QUIET = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False, "num_sanity_val_steps": 0}


def optimizer_for(model):
    groups = [
        {"params": [each for each in model.parameters() if each.dim() > 1], "weight_decay": 0.3},
        {"params": [each for each in model.parameters() if each.dim() <= 1], "weight_decay": 0.0},
    ]
    return torch.optim.AdamW(groups, lr=0.02, eps=1e-3)


def loader(step, rank, world_size):
    rows = TOKENS[step].flatten(0, 1)
    return DataLoader(rows, ROWS // world_size, sampler=DistributedSampler(rows, world_size, rank, shuffle=False))


def generated(generate, device=None):
    prompt = device.to(PROMPT) if device else PROMPT
    return generate(prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=2, do_sample=False).tolist()


def held_fraction(tensors, whole):
    """How much of that many elements this rank holds."""
    return sum(getattr(each, "to_local", each.detach)().numel() for each in tensors) / whole


def shares(model, optimizer):
    whole = sum(each.numel() for each in llama().parameters())
    moments = [state["exp_avg"] for state in optimizer.state.values()]
    return [held_fraction(model.parameters(), whole), held_fraction(moments, whole)]


def whole_weights(model):
    return {key.removeprefix("net."): value for key, value in get_device().full_state_dict(model).items()}


class Tuned(lightning.LightningModule):
    def __init__(self, seed=0, late=False):
        super().__init__()
        self.save_hyperparameters()
        self.net = None if late else llama(seed)

    def configure_model(self):
        if self.net is None:
            self.net = llama(self.hparams.seed + self.global_rank)
            self.built_on = self.net.device.type

    def forward(self, tokens):
        return self.net(input_ids=tokens, labels=tokens).loss

    def training_step(self, batch):
        return self(batch)

    def validation_step(self, batch):
        self.log("loss", self(batch), sync_dist=True)

    test_step = validation_step

    def predict_step(self, batch):
        return generated(self.net.generate, get_device())

    def configure_optimizers(self):
        return optimizer_for(self)

    def train_dataloader(self):
        return loader(self.current_epoch, self.global_rank, self.trainer.world_size)

    def val_dataloader(self):
        return loader(0, self.global_rank, self.trainer.world_size)

    test_dataloader = val_dataloader


def make_trainer(shard=True, **options):
    usual = {
        "strategy": DeviceStrategy(shard=shard),
        "max_epochs": STEPS,
        "accumulate_grad_batches": MICRO_BATCHES,
        "gradient_clip_val": MAX_NORM,
        "reload_dataloaders_every_n_epochs": 1,
        "enable_checkpointing": "callbacks" in options,
        "limit_val_batches": 0,
    }
    return lightning.Trainer(**QUIET | usual | options)


def make_fabric(shard=True, **options):
    fabric = lightning.Fabric(**{"strategy": fabric_adapter.DeviceStrategy(shard=shard)} | options)
    fabric.launch()
    return fabric


def fabric_steps(fabric, model, optimizer, steps):
    """Returns the gradient norms."""
    norms = []
    for step in steps:
        for index, batch in enumerate(fabric.setup_dataloaders(loader(step, fabric.global_rank, fabric.world_size))):
            with fabric.no_backward_sync(model, enabled=index < MICRO_BATCHES - 1):
                fabric.backward(model(input_ids=batch, labels=batch).loss / MICRO_BATCHES)
        norms.append(fabric.clip_gradients(model, optimizer, max_norm=MAX_NORM).item())
        optimizer.step()
        optimizer.zero_grad()
    return norms

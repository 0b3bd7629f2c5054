"""Train a small network data-parallel, on whatever device this machine has.

    accelerators run examples/mlp.py --checkpoint mlp.pt

Each batch is split among the ranks, so without dropout any number of them reaches the same weights.
"""

from __future__ import annotations

import argparse
from collections.abc import Sequence

import torch
from torch import nn

from accelerators import get_device, load_checkpoint, save_checkpoint

FEATURES, CLASSES = 32, 4


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=100, help="the step to stop at")
    parser.add_argument("--batch-size", type=int, default=192, help="samples in a step, over all ranks")
    parser.add_argument("--dropout", type=float, default=0.0)
    parser.add_argument("--checkpoint", metavar="FILE", help="where to save at the end")
    parser.add_argument("--resume", metavar="FILE", help="a checkpoint to go on from")
    return parser.parse_args(argv)


def make_batch(step: int, size: int) -> dict[str, torch.Tensor]:
    """The same on every rank. A point's class is that of the largest of its first features."""
    inputs = torch.randn(size, FEATURES, generator=torch.Generator().manual_seed(step))
    return {"inputs": inputs, "labels": inputs[:, :CLASSES].argmax(1)}


def main(argv: Sequence[str] | None = None) -> None:
    options = parse(argv)
    device = get_device()
    with device.init_process_group() as group:
        if options.batch_size % group.world_size:
            raise SystemExit(f"--batch-size must be a multiple of the {group.world_size} ranks")
        device.manual_seed(0)
        net = nn.Sequential(nn.Linear(FEATURES, 64), nn.Tanh(), nn.Dropout(options.dropout), nn.Linear(64, CLASSES))
        model = device.data_parallel(device.to(net))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
        device.manual_seed(1 + group.rank)  # Each rank drops other units.

        step = 0
        if options.resume:
            saved = load_checkpoint(options.resume)
            net.load_state_dict(saved["model"])
            optimizer.load_state_dict(saved["optimizer"])
            step = saved["step"]
            if len(saved["random"]) == group.world_size:
                device.set_rng_state(saved["random"][group.rank])

        while step < options.steps:
            whole = make_batch(step, options.batch_size)
            batch = device.to({name: rows[group.rank :: group.world_size] for name, rows in whole.items()})
            scores = model(batch["inputs"])
            loss = nn.functional.cross_entropy(scores, batch["labels"])
            loss.backward()
            device.step(optimizer)
            optimizer.zero_grad()
            step += 1
            if step % 20 == 0 or step == options.steps:
                accuracy = (scores.argmax(1) == batch["labels"]).float().mean()
                means = group.all_reduce({"loss": loss, "accuracy": accuracy}, "mean")
                device.mark_step()
                if group.rank == 0:
                    print(f"step {step}: loss {means['loss'].item():.3f}, accuracy {means['accuracy'].item():.0%}")

        if options.checkpoint:
            state = {"model": net.state_dict(), "optimizer": optimizer.state_dict(), "step": step}
            save_checkpoint(state | {"random": group.all_gather_object(device.get_rng_state())}, options.checkpoint)


if __name__ == "__main__":
    main()

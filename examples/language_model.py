"""Fine-tune a causal language model in mixed precision, on whatever device this machine has. Needs transformers.

    accelerators run examples/language_model.py --checkpoint lm.pt

The text is Python's own language reference, unless --text names a file.
"""

from __future__ import annotations

import argparse
import math
from collections.abc import Sequence
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
from tqdm import tqdm
from transformers import AutoModelForCausalLM, AutoTokenizer

from accelerators import Group, get_device, load_checkpoint, save_checkpoint


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name on the Hugging Face Hub, or a folder")
    parser.add_argument("--text", type=Path, metavar="FILE", help="UTF-8 text to train on")
    parser.add_argument("--steps", type=int, default=100, help="the step to stop at")
    parser.add_argument("--batch-size", type=int, default=4, help="sequences in a step, on each rank")
    parser.add_argument("--length", type=int, default=128, help="tokens in a sequence")
    parser.add_argument("--eval-batches", type=int, default=4, help="held-out batches on each rank")
    parser.add_argument("--checkpoint", metavar="FILE", help="where to save")
    parser.add_argument("--save-every", type=int, default=50, metavar="STEPS")
    parser.add_argument("--resume", metavar="FILE", help="a checkpoint to go on from, made on any device")
    return parser.parse_args(argv)


def load_sequences(options: argparse.Namespace) -> torch.Tensor:
    """Rows of one length, in a fixed shuffled order. A device with static shapes then compiles only once."""
    text = options.text.read_text(encoding="utf-8-sig") if options.text else "\n".join(topics.values())
    tokens = torch.tensor(AutoTokenizer.from_pretrained(options.model)(text, verbose=False)["input_ids"])
    rows = tokens[: len(tokens) // options.length * options.length].view(-1, options.length)
    return rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))]


def batch_at(index: int, rows: torch.Tensor, size: int, group: Group) -> dict[str, torch.Tensor]:
    start = (index * group.world_size + group.rank) * size
    tokens = rows[torch.arange(start, start + size) % len(rows)]
    return group.device.to({"input_ids": tokens, "labels": tokens})


def evaluate(net: Any, rows: torch.Tensor, options: argparse.Namespace, group: Group) -> str:
    device, totals = group.device, {"loss": 0.0, "tokens": 0}
    net.eval()
    for index in range(options.eval_batches):
        with torch.no_grad(), device.autocast():
            loss = net(**batch_at(index, rows, options.batch_size, group), use_cache=False).loss
        device.mark_step()
        predicted = options.batch_size * (options.length - 1)
        totals = {"loss": totals["loss"] + loss.item() * predicted, "tokens": totals["tokens"] + predicted}
    net.train()
    totals = group.all_reduce(totals)
    mean = totals["loss"] / max(totals["tokens"], 1)
    return f"held-out loss {mean:.3f}, perplexity {math.exp(min(mean, 99)):.1f}, over {totals['tokens']} tokens"


def main(argv: Sequence[str] | None = None) -> None:
    options = parse(argv)
    device = get_device()
    with device.init_process_group() as group:
        with group.main_first(local=True):  # One download for each host.
            rows = load_sequences(options)
            # transformers' optional kernels refuse device types that they do not know.
            net = AutoModelForCausalLM.from_pretrained(options.model, use_kernels=False)
        held_out = options.eval_batches * options.batch_size * group.world_size
        if len(rows) <= held_out:
            raise SystemExit(f"The text has {len(rows)} sequences, and {held_out} are held out. Give a longer one.")
        model = device.data_parallel(device.to(net))
        optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5)
        device.manual_seed(group.rank)

        done = 0
        if options.resume:
            saved = load_checkpoint(options.resume)
            net.load_state_dict(saved["model"])
            optimizer.load_state_dict(saved["optimizer"])
            done = saved["step"]
            if len(saved["random"]) == group.world_size:
                device.set_rng_state(saved["random"][group.rank])
            del saved
            device.mark_step()

        def report(step: int) -> None:
            result = evaluate(net, rows[:held_out], options, group)
            if group.rank == 0:
                print(f"step {step} on {device.name}: {result}", flush=True)

        report(done)
        with tqdm(initial=done, total=options.steps, unit="step", disable=group.rank != 0) as progress:
            for step in range(done + 1, options.steps + 1):
                with device.autocast():
                    loss = model(**batch_at(step, rows[held_out:], options.batch_size, group), use_cache=False).loss
                loss.backward()
                torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
                device.step(optimizer)
                optimizer.zero_grad()
                progress.set_postfix(loss=f"{group.all_reduce(loss.item(), 'mean'):.3f}", refresh=False)
                progress.update()
                if options.checkpoint and (step % options.save_every == 0 or step == options.steps):
                    state = {"model": net.state_dict(), "optimizer": optimizer.state_dict(), "step": step}
                    state["random"] = group.all_gather_object(device.get_rng_state())
                    save_checkpoint(state, options.checkpoint)
        report(max(done, options.steps))


if __name__ == "__main__":
    main()

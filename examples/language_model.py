"""Fine-tune a causal language model in bfloat16, on whatever device this machine has. Needs transformers.

    accelerators run examples/language_model.py --shard --checkpoint runs/lm

The text is Python's own language reference, unless --text names a file. On SIGTERM it saves and exits. Run it again, on
any device and any number of ranks, and it goes on from the next sample.
"""

from __future__ import annotations

import argparse
import math
from collections.abc import Sequence
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
from huggingface_hub import snapshot_download
from torch.utils.data import DataLoader
from tqdm import tqdm
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from accelerators import Checkpoints, Device, Loader, ParallelModule, get_device


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument(
        "--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name on the Hugging Face Hub, or a folder"
    )
    parser.add_argument("--shard", action="store_true", help="spread the model over the ranks, instead of copying it")
    parser.add_argument("--text", type=Path, metavar="FILE", help="UTF-8 text to train on")
    parser.add_argument("--steps", type=int, default=100, help="the step to stop at")
    parser.add_argument("--batch-size", type=int, default=4, help="sequences in a step, on each rank")
    parser.add_argument("--learning-rate", type=float, default=5e-5, metavar="RATE")
    parser.add_argument("--length", type=int, default=128, help="tokens in a sequence")
    parser.add_argument("--held-out", type=int, default=32, metavar="SEQUENCES", help="how many to evaluate on")
    parser.add_argument("--checkpoint", metavar="FOLDER", help="where to keep the run, and to go on from")
    parser.add_argument("--save-every", type=int, default=50, metavar="STEPS")
    parser.add_argument("--resume", metavar="FOLDER", help="another run to go on from")
    return parser.parse_args(argv)


def model_folder(name: str) -> str:
    if Path(name).is_dir():
        return name
    return snapshot_download(name, allow_patterns=["*.json", "*.txt", "*.safetensors"], ignore_patterns="*/*")


def load_sequences(folder: str, options: argparse.Namespace) -> list[torch.Tensor]:
    """Rows of one length, so that a device with static shapes compiles only once, in a fixed shuffled order."""
    text = options.text.read_text(encoding="utf-8-sig") if options.text else "\n".join(topics.values())
    tokens = torch.tensor(AutoTokenizer.from_pretrained(folder)(text, verbose=False)["input_ids"])
    rows = tokens[: len(tokens) // options.length * options.length].view(-1, options.length)
    if len(rows) <= options.held_out:
        raise SystemExit(f"The text has {len(rows)} sequences, and {options.held_out} are held out. Give a longer one.")
    return list(rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))])


def load_model(device: Device, folder: str, shard: bool) -> ParallelModule:
    """In float32, since an update is too small to change a weight in bfloat16."""
    if shard:
        with torch.device("meta"):
            net = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder), dtype=torch.float32)
        return device.shard(net, weights=folder)
    # transformers' optional kernels refuse device types that they do not know.
    net = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, use_kernels=False)
    return device.data_parallel(device.to(net))


def evaluate(device: Device, model: ParallelModule, loader: Loader) -> str:
    model.eval()
    losses = []
    for tokens in loader:
        with torch.no_grad(), device.autocast():
            logits = model(tokens, use_cache=False).logits[:, :-1].float()
        by_token = torch.nn.functional.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten(), reduction="none")
        losses += loader.gather(by_token.view(len(tokens), -1).mean(1)).tolist()
    model.train()
    mean = sum(losses) / len(losses)
    return f"held-out loss {mean:.3f}, perplexity {math.exp(min(mean, 99)):.1f}, over {len(losses)} sequences"


def main(argv: Sequence[str] | None = None) -> None:
    options = parse(argv)
    device = get_device()
    with device.init_process_group() as group:
        with group.main_first(local=True):  # One download for each host.
            folder = model_folder(options.model)
        rows: Any = load_sequences(folder, options)
        held_out = device.loader(DataLoader(rows[: options.held_out], options.batch_size))
        loader = device.loader(DataLoader(rows[options.held_out :], options.batch_size, shuffle=True, drop_last=True))
        model = load_model(device, folder, options.shard)
        optimizer = torch.optim.AdamW(model.parameters(), lr=options.learning_rate)
        device.manual_seed(group.rank)  # Each rank drops other units.

        state = {"model": model, "optimizer": optimizer, "loader": loader}
        checkpoints, stop = options.checkpoint and Checkpoints(options.checkpoint, keep=2), group.stop_signal()
        source = Checkpoints(options.resume) if options.resume else checkpoints
        step = (source.restore(state) if source else None) or 0
        group.print(f"step {step} on {device.name}: {evaluate(device, model, held_out)}", flush=True)

        finished = step >= options.steps
        with tqdm(initial=step, total=options.steps, unit="step", disable=not group.is_main) as progress:
            while not finished:
                for tokens in loader:
                    with device.autocast():
                        loss = model(tokens, labels=tokens, use_cache=False).loss
                    loss.backward()
                    device.clip_grad_norm(model, 1.0)
                    device.step(optimizer, zero_grad=True)
                    step += 1
                    progress.set_postfix(loss=f"{group.all_reduce(loss.item(), 'mean'):.3f}", refresh=False)
                    progress.update()
                    finished = stop() or step == options.steps
                    if checkpoints and (finished or step % options.save_every == 0):
                        checkpoints.save(state, step)
                    if finished:
                        break
        group.print(f"step {step} on {device.name}: {evaluate(device, model, held_out)}", flush=True)


if __name__ == "__main__":
    main()

"""What the tests of the transformers adapter share: live ranks, options, data, and the stock trainer as reference."""

import functools
import importlib.util

import pytest
import torch

from support import sharding
from support.ranks import Job, jobs, on_ranks


def import_adapter():
    return importlib.import_module("accelerators.integrations.transformers")


OPTIONS = {"preload": "transformers", "env": {"HF_HUB_OFFLINE": "1", "DATASETS_VERBOSITY": "error"}}
# With torchrun's mark, merely importing transformers starts a process group on trn1-xla.
_RANKS = OPTIONS | {"env": OPTIONS["env"] | {"TORCHELASTIC_RUN_ID": "none", "GROUP_RANK": 0}, "setup": import_adapter}
MARKS = [pytest.mark.frameworks, pytest.mark.xdist_group("transformers")]
_ALONE = OPTIONS | {"world_size": 1, "env": OPTIONS["env"] | {"USE_TORCH_XLA": "0"}}
if importlib.util.find_spec("torch_xla"):
    _ALONE["preload"] = ()  # transformers reads that variable when it is imported.
ALONE = Job("cpu", **_ALONE)
"""One plain CPU process."""

BATCH = 4  # Over all ranks.
TOKENS = torch.randint(3, 37, (24, 6), generator=torch.Generator().manual_seed(1))
QUIET = {"disable_tqdm": True, "report_to": "none", "dataloader_pin_memory": False}
# With the default eps, AdamW would blow the rounding errors of tiny gradients up to whole steps.
UPDATES = {"learning_rate": 0.02, "adam_epsilon": 1e-3, "weight_decay": 0.3, "max_grad_norm": 0.1}


def trainer_jobs(*presets, full=(), floor=True):
    """`jobs`, marked also for the oldest frameworks. In CI those come with a torch that has no eager presets."""
    old = {"cpu", "trn1-xla", *(set(full) - set(presets))} if floor else ()
    return [
        pytest.param(*each.values, id=each.id, marks=[*each.marks, *[pytest.mark.floor] * (each.id in old)])
        for each in jobs(*presets, full=full, **_RANKS)
    ]


alone = on_ranks("cpu", **_ALONE)


def llama(seed=0, **config):
    """One layer, since compiling is what these tests spend their time on."""
    return sharding.llama(seed, num_hidden_layers=1, **config)


def llama_on_meta():
    with torch.device("meta"):
        return llama()


def rows(count=24):
    """They have different numbers of labels, so that a mean per rank differs from the mean per token."""
    labels = TOKENS.clone()
    for row in range(count):
        labels[row, : 1 + row % 3] = -100
    return [{"input_ids": TOKENS[row], "labels": labels[row]} for row in range(count)]


def build(folder, model=None, *, world_size, stock=False, trainer_options=None, **options):
    """A trainer of a small Llama for five steps of two batches, which is an epoch and two thirds."""
    from transformers import Trainer, TrainingArguments

    from accelerators.integrations.transformers import DeviceArguments, DeviceTrainer

    sizes = {f"per_device_{use}_batch_size": BATCH // world_size for use in ("train", "eval")}
    steps = {"max_steps": 5, "gradient_accumulation_steps": 2, "logging_steps": 1, "save_strategy": "no"}
    options = QUIET | UPDATES | sizes | steps | {"average_tokens_across_devices": True} | options
    args = TrainingArguments(str(folder), use_cpu=True, **options) if stock else DeviceArguments(str(folder), **options)
    parts = {"model": llama() if model is None else model, "train_dataset": rows(), "eval_dataset": rows(7)}
    return (Trainer if stock else DeviceTrainer)(args=args, **parts | (trainer_options or {}))


def history(trainer):
    return [(entry["loss"], float(entry["grad_norm"])) for entry in trainer.state.log_history if "loss" in entry]


def saved_weights(folder):
    from transformers import AutoModelForCausalLM

    model, report = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values()), report
    assert model.config.architectures == [type(model).__name__]
    return dict(model.state_dict())


def stock_run(folder):
    trainer = build(folder, world_size=1, stock=True, save_strategy="steps", save_steps=2)
    trainer.train()
    predicted = trainer.predict(rows(7))
    logits, labels = torch.tensor(predicted.predictions), torch.tensor(predicted.label_ids)
    weights = dict(trainer.model.state_dict())
    return {"weights": weights, "history": history(trainer), "logits": logits, "labels": labels, "folder": folder}


def reference(tmp_path_factory):
    return _reference(tmp_path_factory.getbasetemp() / "stock-trainer")


@functools.cache
def _reference(folder):
    (found,) = ALONE.run(stock_run, folder=folder)
    assert min(norm for _, norm in found["history"]) > UPDATES["max_grad_norm"], "Clipping must take effect."
    return found


def assert_same_weights(found, expected):
    """Training moves the weights by up to 0.06."""
    torch.testing.assert_close(found, expected, atol=2e-5, rtol=0)


def assert_like_reference(report, expected):
    assert_same_weights(report["weights"], expected["weights"])
    torch.testing.assert_close(report["history"], expected["history"], atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(report["logits"], expected["logits"], atol=1e-4, rtol=0)
    assert torch.equal(report["labels"], expected["labels"])

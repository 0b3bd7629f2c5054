"""The real distilgpt2, trained on one device and resumed on another."""

import re
import shutil

import pytest
import torch

from support.processes import REPOSITORY, lacking, run_ranks

pytestmark = pytest.mark.frameworks

SCRIPT = REPOSITORY / "examples" / "language_model.py"
TEXT = "The quick brown fox asks each rank for a gradient, and every rank answers with the mean of all. " * 40
# One bucket, since the XLA simulator compiles the backward pass again for each. Huge pages halve the kernel's time.
FASTER = {"ALLREDUCE_GRADIENTS_BUCKET_SIZE_MB": 0, "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}


@pytest.fixture
def folder(tmp_path):
    from huggingface_hub import try_to_load_from_cache

    if not isinstance(try_to_load_from_cache("distilbert/distilgpt2", "model.safetensors"), str):
        lacking("needs distilbert/distilgpt2 in the Hugging Face cache; nox fetches it")
    (tmp_path / "text.txt").write_text(TEXT)
    yield tmp_path
    shutil.rmtree(tmp_path)  # A checkpoint is 1 GB.


def train(folder, preset, world_size, steps, *resume):
    """The device's name, and the held-out loss by step."""
    options = ["--text", "text.txt", "--length", 16, "--checkpoint", "lm.pt", "--steps", steps, *resume]
    options += ["--batch-size", 2 // world_size, "--eval-batches", 1]
    env = {"ACCELERATORS_SIMULATE": preset, "HF_HUB_OFFLINE": 1} | FASTER
    ranks = [rank.check() for rank in run_ranks(SCRIPT, world_size, *options, env=env, cwd=folder, timeout=550)]
    reports = re.findall(r"step (\d+) on (\w+): held-out loss ([\d.]+),.* over 30 tokens", ranks[0].stdout)
    assert f"{steps}/{steps}" in ranks[0].stderr, "the progress bar must reach its end"
    return reports[0][1], {int(step): float(loss) for step, _, loss in reports}


@pytest.mark.parametrize(
    ("first", "second", "devices"),
    [
        (("gaudi2-lazy", 2), ("", 1), ("hpu", "cpu")),
        pytest.param(("", 1), ("trn1-xla", 2), ("cpu", "neuron"), marks=pytest.mark.xla),
    ],
    ids=["gaudi2-lazy to cpu", "cpu to trn1-xla"],
)
def test_it_trains_and_resumes_on_another_device(folder, first, second, devices):
    first_device, before = train(folder, *first, 1)
    second_device, after = train(folder, *second, 2, "--resume", "lm.pt")
    assert (first_device, second_device) == devices
    assert after[1] == pytest.approx(before[1], abs=0.05)
    assert after[2] < after[1] - 0.1 < before[0] - 0.2

    saved = torch.load(folder / "lm.pt", weights_only=True, mmap=True)
    head, embedding = saved["model"]["lm_head.weight"], saved["model"]["transformer.wte.weight"]
    assert head.is_cpu and head.data_ptr() == embedding.data_ptr()
    assert saved["step"] == saved["optimizer"]["state"][0]["step"] == 2

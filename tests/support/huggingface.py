"""One job per machine runs the Accelerate adapter as a script does, from its first import to its exit."""

import functools
import tempfile
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch

from support.example import example_env
from support.processes import REPOSITORY
from support.scripts import run_script_ranks
from support.tiny_models import with_support

SCRIPT = REPOSITORY / "tests/integrations/huggingface_job.py"

DEVICES = {  # Each machine's device, and its type.
    "cpu": ("cpu", "cpu"),
    "reversed": ("reversed", "cpu"),  # The job registers it. Its backend's ranks run against the launcher's.
    "example": ("example", "cpu"),
    "gaudi2-lazy": ("hpu", "hpu"),
    "trn2-native": ("neuron", "neuron"),
    "trn1-xla": ("neuron", "xla"),
}
_ON_DEMAND = ("cpu", "example", "gaudi2-lazy")  # Lightning's tests have these in CI.
MACHINES = [
    pytest.param(
        name,
        marks=[pytest.mark.xdist_group(f"huggingface-{name}")]
        + [pytest.mark.xla] * name.endswith("xla")
        + [pytest.mark.floor] * (name != "trn2-native")
        + [pytest.mark.full] * (name in _ON_DEMAND),
    )
    for name in DEVICES
]


@dataclass
class Job:
    machine: str
    device: str
    device_type: str
    ranks: list
    """What each rank reported, in the backend's order."""


def run_job(machine):
    outcome = _run_once(machine)
    if isinstance(outcome, BaseException):
        raise outcome
    return outcome


@functools.cache
def _run_once(machine):
    env = with_support(_machine_env(machine)) | {"HF_HUB_OFFLINE": "1"}
    with tempfile.TemporaryDirectory() as folder:
        try:
            for rank in run_script_ranks(SCRIPT, [env] * 2, folder, preload="transformers"):
                rank.check()
        except (AssertionError, pytest.fail.Exception) as failure:
            return failure
        ranks = [torch.load(Path(folder, f"report{rank}.pt"), weights_only=False) for rank in range(2)]
    return Job(machine, *DEVICES[machine], ranks)


def _machine_env(machine):
    if machine == "example":
        return example_env()
    if machine in ("cpu", "reversed"):
        return {"ACCELERATORS_DEVICE": machine}
    if machine == "trn1-xla":
        # With torchrun's mark, merely importing transformers starts a process group on this stack.
        return {"ACCELERATORS_SIMULATE": machine, "TORCHELASTIC_RUN_ID": "none", "GROUP_RANK": 0}
    return {"ACCELERATORS_SIMULATE": machine}

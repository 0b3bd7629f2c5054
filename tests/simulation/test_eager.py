"""The simulator's torch device and process group, without any vendor."""

import re
from pathlib import Path

import pytest

from support.processes import run_ranks

SCRIPT = Path(__file__).with_name("eager_checks.py")


@pytest.fixture(scope="module")
def failures_by_rank():
    return [rank.json() for rank in run_ranks(SCRIPT)]


@pytest.mark.parametrize("check", re.findall(r"^def check_(\w+)", SCRIPT.read_text(), re.MULTILINE))
def test_device(failures_by_rank, check):
    for rank, failures in enumerate(failures_by_rank):
        assert failures[f"check_{check}"] is None, f"On rank {rank}:\n{failures[f'check_{check}']}"

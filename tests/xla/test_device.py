"""`XLADevice` on the real torch_xla."""

from pathlib import Path

import pytest

from support.tpu import assert_passed, checks_in, run_on_preset

PRESET = "tpu-v4-xla"
CHECKS = Path(__file__).with_name("device_checks.py")

pytestmark = pytest.mark.xla

# A plugin that gives its runtime no variables of its own, activated as one rank of two.
FORGETFUL = """
import os
from accelerators import AcceleratorError, Host, Probe, Ranks, Status
from accelerators.xla import XLADevice
from support.tpu import report

class Forgetful(XLADevice):
    name, pjrt_device, group_first = "forgetful", "TPU", False

    def probe(self):
        return self.xla_problem() or Probe(Status.available, count=2)

{before}
try:
    Forgetful(Host.current()).activate(Ranks(0, 2, local_world_size=2))
except AcceleratorError as error:
    report(f"{{type(error).__name__}}: {{error}}")
"""


@pytest.fixture(scope="module")
def job():
    return run_on_preset(PRESET, CHECKS, {}, {})


@pytest.mark.parametrize("check", checks_in(CHECKS))
def test_two_ranks(job, check):
    assert_passed(job, check)


def test_an_xla_device_that_is_the_host_cpu_is_an_error():
    """Without the simulator: torch_xla falls back to its CPU runtime by itself."""
    [error] = run_on_preset(None, FORGETFUL.format(before="import torch_xla; torch_xla.device()"), {})
    assert error.startswith("DeviceUnavailableError")
    assert "xla:0 is really the host CPU" in error
    assert "already started" in error


def test_a_runtime_that_is_alone_among_several_ranks_is_an_error():
    [error] = run_on_preset(PRESET, FORGETFUL.format(before=""), {"TPU_VISIBLE_CHIPS": 0})
    assert error.startswith("PlacementError")
    assert "started a world of 2, but the XLA runtime has a world of 1" in error


def test_a_tensor_made_before_activation_is_named_as_the_cause():
    [error] = run_on_preset(PRESET, FORGETFUL.format(before="import torch, torch_xla; torch.ones(1, device='xla')"), {})
    assert "holds 4 forgetful devices" in error
    assert "before anything makes an XLA tensor" in error

"""The preset tpu-v6e-native."""

from importlib.metadata import version
from pathlib import Path

import pytest

from support.tpu import assert_passed, checks_in, run_on_preset

PRESET = "tpu-v6e-native"
JOB, STARTUP = (Path(__file__).with_name(name) for name in ("native_checks.py", "native_startup_checks.py"))

pytestmark = pytest.mark.skipif(
    tuple(map(int, version("torch").split(".")[:2])) < (2, 11), reason="torch-tpu needs torch 2.11"
)


@pytest.fixture(scope="module")
def job():
    bounds = {"TPU_HOST_BOUNDS": "1,1,1", "TPU_CHIPS_PER_HOST_BOUNDS": "1,1,1"}
    workers = [bounds | {"TPU_VISIBLE_CHIPS": chip, "TPU_VISIBLE_DEVICES": chip} for chip in (3, 2, 1, 0)]
    return run_on_preset(PRESET, JOB, *workers)


@pytest.fixture(scope="module")
def startups():
    return run_on_preset(PRESET, STARTUP, {})


@pytest.mark.parametrize("check", checks_in(JOB))
def test_job(job, check):
    assert_passed(job, check)


@pytest.mark.parametrize("check", checks_in(STARTUP))
def test_startup(startups, check):
    assert_passed(startups, check)


def test_the_plugin_loads_the_stack_when_autoloading_is_off():
    script = """
        import torch
        from accelerators import get_device
        from support.tpu import report
        report([hasattr(torch, "tpu"), str(get_device().to(torch.ones(1)).device)])
    """
    assert run_on_preset(PRESET, script, {"TORCH_DEVICE_BACKEND_AUTOLOAD": 0}) == [[False, "tpu:0"]]

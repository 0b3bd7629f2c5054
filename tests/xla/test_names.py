"""Our use of torch_xla against the installed package, with no simulator in between."""

from pathlib import Path

import pytest

from support.tpu import assert_passed, checks_in, run_on_preset

CHECKS = Path(__file__).with_name("name_checks.py")

pytestmark = pytest.mark.xla


@pytest.fixture(scope="module")
def results():
    return run_on_preset(None, CHECKS, {"PJRT_DEVICE": "CPU"})


@pytest.mark.parametrize("check", checks_in(CHECKS))
def test_names(results, check):
    assert_passed(results, check)

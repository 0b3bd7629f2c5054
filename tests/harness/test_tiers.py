"""What each tier selects."""

import pytest

from support.processes import REPOSITORY
from support.scripts import run_script

# What the test group does not install.
EXTRAS = ("accelerate", "huggingface_hub", "lightning", "peft", "ray", "torch_xla", "transformers")
COLLECT = f"""
    import sys, pytest
    sys.modules.update(dict.fromkeys({EXTRAS}))
    sys.exit(pytest.main(["--collect-only", "-q", "-p", "no:cacheprovider", "-p", "pytest_timeout", *sys.argv[1:]]))
"""


def collected(*options):
    finished = run_script(COLLECT, *options, cwd=REPOSITORY, env={"PYTEST_DISABLE_PLUGIN_AUTOLOAD": 1}).check()
    return [line for line in finished.stdout.splitlines() if "::" in line]


def test_the_quick_tier_covers_every_area_and_is_collected_without_extras():
    areas = {path.parent.name for path in REPOSITORY.glob("tests/*/test_*.py")}
    assert areas - {test.split("/")[1] for test in collected("-m", "quick")} == set()


@pytest.mark.parametrize(("options", "wider"), [([], False), (["--full"], True), (["-m", "full"], True)])
def test_the_full_matrix_runs_only_on_demand(options, wider):
    found = collected("tests/harness/test_ranks.py", *options)
    assert found
    assert any("trn2-native" in test for test in found) == wider

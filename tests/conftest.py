import importlib.util
import os
import re
import sys

import pytest
from hypothesis import HealthCheck, settings

from support.processes import lacking

# Every process that a test starts inherits these.
for name in [name for name in os.environ if name.startswith("ACCELERATORS_")]:
    del os.environ[name]
os.environ.update(
    OMP_NUM_THREADS="1",
    CUDA_VISIBLE_DEVICES="",
    TPU_SKIP_MDS_QUERY="1",
    RAY_USAGE_STATS_ENABLED="0",
    HF_HUB_DISABLE_TELEMETRY="1",
    # Most graphs run once, so optimising their machine code only costs time.
    XLA_FLAGS="--xla_backend_optimization_level=0 --xla_cpu_use_fusion_emitters=false",
)

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--full", action="store_true", help="also run the tests marked full")


def pytest_configure(config):
    config.addinivalue_line("markers", "quick: part of the tier that answers in two minutes, without extras")
    config.addinivalue_line("markers", "full: a wider matrix, which runs only with --full or when -m names it")
    config.addinivalue_line("markers", "xdist_group(name): tests that one worker runs, because they share a job")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    named = re.findall(r"\w+", config.option.markexpr)
    unwanted = set() if config.option.full or "full" in named else {"full"}
    if named == ["quick"]:
        unwanted |= {"xla", "frameworks"}  # So that a whole test or module can be marked quick.
    dropped = {item for item in items if unwanted & {mark.name for mark in item.iter_markers()}}
    config.hook.pytest_deselected(items=list(dropped))
    items[:] = [item for item in items if item not in dropped]
    # Tests that name a group of their own share a long job, so start them first. The rest share by module or class.
    items.sort(key=lambda item: not item.get_closest_marker("xdist_group"))
    for item in items:
        if not item.get_closest_marker("xdist_group"):
            item.add_marker(pytest.mark.xdist_group(item.parent.nodeid))


@pytest.hookimpl(wrapper=True)
def _undo_torch_xlas_variables():
    """The frameworks import torch_xla, which writes variables that would reach every later test's processes."""
    before = None if "torch_xla" in sys.modules else dict(os.environ)
    try:
        return (yield)
    finally:
        if before is not None and "torch_xla" in sys.modules:
            os.environ.clear()
            os.environ.update(before)


pytest_collection = pytest_fixture_setup = pytest_runtest_call = _undo_torch_xlas_variables


def pytest_runtest_setup(item):
    if item.get_closest_marker("xla") and not importlib.util.find_spec("torch_xla"):
        lacking("needs torch_xla; `nox -s xla` installs it")

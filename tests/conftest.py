import os

import pytest
from hypothesis import HealthCheck, settings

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

# Modules that read the results of the same jobs, which each worker would otherwise run for itself.
_SHARING = {"test_fabric.py": "test_lightning.py", "test_transformers.py": "test_accelerate.py"}


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Keep each module or class on one worker, and start with the frameworks, whose jobs take longest."""
    items.sort(key=lambda item: (item.path.name != "test_ray.py", item.path.parent.name != "integrations"))
    for item in items:
        module = _SHARING.get(item.path.name, item.path.name)
        item.add_marker(
            pytest.mark.xdist_group(f"{item.path.parent.name}-{module}-{getattr(item.cls, '__name__', '')}")
        )

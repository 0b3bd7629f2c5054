import os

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
)

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

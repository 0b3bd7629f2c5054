"""A real local Ray cluster that reaches nothing beyond this machine."""

import json
import tempfile
from pathlib import Path

from support.processes import REPOSITORY, run_python
from support.tiny_models import with_support

DRIVER = REPOSITORY / "tests/integrations/ray_job.py"


def offline_env(home):
    """Ray asks cloud metadata servers who its provider is, unless it finds this file in the home folder."""
    Path(home, "ray_bootstrap_config.yaml").write_text("{}")
    return {"HOME": str(home), "RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}


def fit_all(folder, runs):
    """Make each run in turn on one cluster, from a driver without an accelerator. Returns each one's error or None."""
    # A short path, since Ray's sockets are below it.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as home:
        env = with_support(offline_env(home)) | {"RAY_TMPDIR": home}
        run_python(DRIVER, folder, json.dumps(runs), env=env, timeout=1100).check()
    return json.loads(Path(folder, "errors.json").read_text())

import json

import pytest

from support.processes import run
from support.slurm import slurm_cluster


@pytest.fixture(scope="session")
def slurm():
    with slurm_cluster(nodes=2) as variables:
        yield variables


@pytest.fixture
def launch(tmp_path):
    """Runs a command, and returns the reports that its processes left in the working folder, in rank order."""

    def launch(*command, env=None):
        finished = run(command, env=env, cwd=tmp_path)
        # sbatch keeps a job's output in a file.
        finished.stdout += "".join(path.read_text() for path in tmp_path.glob("slurm-*.out"))
        finished.check()
        return sorted((json.loads(path.read_text()) for path in tmp_path.glob("*.json")), key=lambda each: each["rank"])

    return launch

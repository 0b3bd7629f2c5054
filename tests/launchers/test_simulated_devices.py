"""Vendors' runtimes expect torchrun's variables. Under real srun and mpirun, the plugins must supply them."""

import pytest

from support.mpi import OPENMPI
from support.processes import CLI, require_programs, run

LAUNCHERS = {"srun": ["srun"], "Open MPI": OPENMPI}


@pytest.mark.parametrize(
    ("launcher", "preset", "backend"),
    [
        ("Open MPI", "trn2-native", "neuron"),
        pytest.param("srun", "trn1-xla", "xla", marks=pytest.mark.xla),
        pytest.param("srun", "trn2-native", "neuron", marks=pytest.mark.full),
        pytest.param("Open MPI", "trn1-xla", "xla", marks=[pytest.mark.xla, pytest.mark.full]),
    ],
)
def test_check(request, launcher, preset, backend):
    require_programs(LAUNCHERS[launcher][0])
    env = request.getfixturevalue("slurm") if launcher == "srun" else None
    report = run([*LAUNCHERS[launcher], "-n", 2, *CLI, "check", "--simulate", preset, "--json"], env=env).json()
    assert (report["device"], report["backend"], report["world_size"]) == ("neuron", backend, 2)
    assert report["ok"]
    assert report["simulated"]

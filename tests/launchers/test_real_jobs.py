"""One unchanged script forms a process group under each real launcher."""

import shlex
import sys
from pathlib import Path

import pytest

from support.mpi import HYDRA, OPENMPI
from support.processes import CLI, free_port, python, require_programs, run

SCRIPT = Path(__file__).with_name("all_reduce.py")
JOB = python(SCRIPT)
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--master-addr=127.0.0.1"]
HYDRA_ON_TWO_NODES = [*HYDRA, "-launcher", "fork", "-hosts", "127.0.0.1,127.0.0.2", "-n", 2]
ONE_TASK_PER_NODE = ["srun", "--nodes=2", "--ntasks-per-node=1"]


def assert_group(reports, launcher, *per_node):
    size = sum(per_node)
    places = [(node, local, count) for node, count in enumerate(per_node) for local in range(count)]
    assert [(each["node_rank"], each["local_rank"], each["local_world_size"]) for each in reports] == places
    for rank, report in enumerate(reports):
        assert (report["launcher"], report["rank"]) == (launcher, rank)
        assert report["world_size"] == report["torch_world_size"] == size
        assert report["total"] == int("1" * size)


@pytest.mark.full
def test_no_launcher(launch):
    assert_group(launch(*JOB), "none", 1)


@pytest.mark.full
def test_torchrun(launch):
    assert_group(launch(*TORCHRUN, f"--master-port={free_port()}", "--nproc-per-node=2", SCRIPT), "torchrun", 2)


def test_srun(launch, slurm):
    assert_group(launch("srun", "-n2", *JOB, env=slurm), "slurm", 2)


def test_a_batch_script_is_a_world_of_one(launch, slurm):
    assert_group(launch("sbatch", "--wait", "-n4", "--wrap", shlex.join(map(str, JOB)), env=slurm), "none", 1)


def test_torchrun_inside_srun(launch, slurm):
    torchrun = [*TORCHRUN, f"--master-port={free_port()}", "--nproc-per-node=2", SCRIPT]
    assert_group(launch("srun", "-n1", *torchrun, env=slurm), "torchrun", 2)


def test_run_takes_the_nodes_from_srun(launch, slurm):
    assert_group(launch(*ONE_TASK_PER_NODE, *CLI, "run", "--nproc", 2, SCRIPT, env=slurm), "torchrun", 2, 2)


@pytest.mark.parametrize(
    ("mpirun", "name"),
    [(OPENMPI, "openmpi"), pytest.param(HYDRA, "hydra", marks=pytest.mark.full)],
    ids=["Open MPI", "MPICH"],
)
def test_mpi(launch, mpirun, name):
    require_programs(mpirun[0])
    assert_group(launch(*mpirun, "-n", 2, *JOB), name, 2)


def test_mpi_on_two_nodes_asks_for_the_address():
    require_programs(HYDRA[0])
    finished = run([*HYDRA_ON_TWO_NODES, *JOB])
    assert finished.returncode != 0
    assert "Set MASTER_ADDR on every rank" in finished.stderr


def test_mpi_on_two_nodes_needs_only_the_address(launch):
    require_programs(HYDRA[0])
    reports = launch(*HYDRA_ON_TWO_NODES, *JOB, env={"MASTER_ADDR": "127.0.0.1"})
    assert [(each["rank"], each["local_world_size"], each["total"]) for each in reports] == [(0, 1, 11), (1, 1, 11)]

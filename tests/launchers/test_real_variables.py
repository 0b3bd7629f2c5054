"""What we read from real launchers in harder situations. These jobs import no torch, so they are cheap."""

import shlex
import socket

import pytest

from support.mpi import HYDRA, OPENMPI
from support.processes import python, require_programs

REPORT = python("""
    import json, os, pathlib, accelerators
    pathlib.Path(f"{os.getpid()}.json").write_text(json.dumps(vars(accelerators.get_ranks())))
""")
MPI = [(OPENMPI, "openmpi"), (HYDRA, "hydra")]


def identities(reports):
    return [(each["launcher"], each["rank"], each["world_size"]) for each in reports]


def twice_at_once(*launcher):
    """Two launches of two ranks, none of which ends before all have reported."""
    rank = ["sh", "-c", '"$@" && until [ $(ls *.json | wc -l) = 4 ]; do sleep 0.1; done', "sh", *REPORT]
    # The second starts once the first is up, since two mpiexec that start together can take the same port.
    both = '"$@" & until [ -n "$(find . -name "*.json")" ]; do sleep 0.1; done; "$@" && wait $!'
    return "sh", "-c", both, "sh", *launcher, "-n", 2, *rank


def assert_two_launches_of_two(reports):
    ports = [each["master_port"] for each in reports]
    assert [each["rank"] for each in reports] == [0, 0, 1, 1]
    assert set(ports[:2]) == set(ports[2:])
    assert len(set(ports)) == 2


def test_concurrent_steps_have_their_own_ports(launch, slurm):
    assert_two_launches_of_two(launch("salloc", "-n4", *twice_at_once("srun", "--exact"), env=slurm))


def test_concurrent_mpich_runs_have_their_own_ports(launch):
    require_programs(HYDRA[0])
    # Ports in a row, which hash apart. Two random ones would collide once in 9000 runs.
    reports = launch(*twice_at_once(*HYDRA), env={"MPIEXEC_PORT_RANGE": "19100:19110"})
    assert_two_launches_of_two(reports)


@pytest.mark.parametrize(
    ("distribution", "places"),
    [("block", [(0, 0, 2), (0, 1, 2), (1, 0, 1)]), ("cyclic", [(0, 0, 2), (1, 0, 1), (0, 1, 2)])],
)
def test_uneven_nodes(launch, slurm, distribution, places):
    reports = launch("srun", "--nodes=2", "-n3", f"--distribution={distribution}", *REPORT, env=slurm)
    assert [(each["node_rank"], each["local_rank"], each["local_world_size"]) for each in reports] == places
    assert {each["master_addr"] for each in reports} == {socket.gethostname().partition(".")[0]}


def test_an_allocations_shell_is_one_process(launch, slurm):
    assert identities(launch("salloc", "-n4", *REPORT, env=slurm)) == [("none", 0, 1)]


def test_a_step_that_keeps_the_jobs_variables(launch, slurm):
    reports = launch("salloc", "-n4", "srun", "--preserve-env", "-n2", *REPORT, env=slurm)
    assert identities(reports) == [("slurm", 0, 2), ("slurm", 1, 2)]


def test_a_batch_script_submitted_from_a_step_is_one_process(launch, slurm):
    submit = ["sbatch", "--wait", "-n2", "--wrap", shlex.join(REPORT)]
    first_task_only = ["sh", "-c", '[ "$SLURM_PROCID" != 0 ] || "$@"', "sh"]
    assert identities(launch("srun", "-n2", *first_task_only, *submit, env=slurm)) == [("none", 0, 1)]


def test_srun_with_pmi(launch, slurm):
    assert identities(launch("srun", "--mpi=pmi2", "-n2", *REPORT, env=slurm)) == [("slurm", 0, 2), ("slurm", 1, 2)]


@pytest.mark.parametrize(("mpirun", "name"), MPI, ids=["Open MPI", "MPICH"])
def test_mpi_inside_an_allocation(launch, slurm, mpirun, name):
    require_programs(mpirun[0])
    reports = launch("salloc", "-n4", *mpirun, "-n", 3, *REPORT, env=slurm)
    assert identities(reports) == [(name, rank, 3) for rank in range(3)]

"""Launches in which the ranks would look for each other in the wrong place."""

import pytest

from accelerators import Ranks
from support.launchers import ranks_of, srun

pytestmark = pytest.mark.quick

FLUX = {
    "FLUX_JOB_ID": "ƒ2XyzAbcd",
    "FLUX_JOB_SIZE": 4,
    "FLUX_JOB_NNODES": 1,
    "FLUX_TASK_RANK": 2,
    "FLUX_TASK_LOCAL_ID": 2,
}
ARBITRARY = {"SLURM_DISTRIBUTION": "arbitrary", "SLURM_STEP_NODELIST": "n[1-2]"}


@pytest.mark.parametrize("pmi", [{}, {"PMI_RANK": 2, "PMI_SIZE": 4}])
def test_flux_on_one_node(pmi):
    ranks = ranks_of(FLUX, pmi)
    assert ranks == Ranks(2, 4, 2, 4, 0, "127.0.0.1", ranks.master_port, "flux")
    assert ranks.master_port != ranks_of(FLUX, {"FLUX_JOB_ID": "ƒ3"}).master_port


def test_flux_on_two_nodes_needs_an_address():
    ranks = ranks_of(FLUX, {"FLUX_JOB_NNODES": 2, "FLUX_TASK_LOCAL_ID": 0})
    assert (ranks.rank, ranks.local_rank, ranks.local_world_size, ranks.master_addr) == (2, 0, None, None)


@pytest.mark.parametrize(
    ("variables", "text", "address"),
    [
        ({"SLURM_HOSTFILE": "/hosts"}, "n2\nn1\n", "n2"),
        ({"SLURM_HOSTFILE": "/hosts"}, "# first\r\nn2*2,n1\r\n", "n2"),
        ({"SLURM_ARBITRARY_NODELIST": "n2,n1"}, "", "n2"),
        ({"SLURM_HOSTFILE": "/on/the/login/node"}, "", None),
    ],
)
def test_slurm_s_arbitrary_layout_follows_the_user_s_list(variables, text, address):
    assert ranks_of(srun(1, 2, 1), ARBITRARY, variables, files={"/hosts": text}).master_addr == address


def test_the_shell_of_several_tasks_warns():
    with pytest.warns(UserWarning, match="--pty.*ACCELERATORS_LAUNCHER=none"):
        assert ranks_of(srun(0, 2), {"SLURM_PTY_PORT": 40123}).world_size == 2


def test_loopback_across_nodes_warns():
    with pytest.warns(UserWarning, match="spans several nodes.*MASTER_ADDR"):
        ranks_of(srun(2, 4, 2), {"MASTER_ADDR": "localhost"})

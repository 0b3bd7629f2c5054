"""Where a launcher gives no port, its ranks derive the same one, and concurrent launches different ones."""

import pytest

from accelerators.launchers._detect import get_job_id
from support import launchers as by
from support.launchers import descendant_of, host_with, ranks_of

pytestmark = pytest.mark.quick


def port(*variables, files=None):
    return ranks_of(*variables, files=files).master_port


@pytest.mark.parametrize(
    ("launch", "id_variable"),
    [
        (by.srun, "SLURM_JOB_ID"),
        (by.srun, "SLURM_STEP_ID"),
        (by.openmpi, "PMIX_NAMESPACE"),
        (by.hydra, "I_MPI_HYDRA_UUID"),
        (by.mvapich, "MPIRUN_ID"),
        (by.pals, "PALS_APID"),
        (by.jsrun, "LSB_JOBID"),
        (by.pmi, "PMI_JOBID"),
    ],
)
def test_ranks_agree_and_launches_differ(launch, id_variable):
    # Open MPI's ids are multiples of 4096.
    launches = [{id_variable: 4096 * number} for number in (1, 2, 3)]
    ports = [{port(launch(rank, 8, 4), each) for rank in range(8)} for each in launches]
    assert [len(agreed) for agreed in ports] == [1, 1, 1]
    assert len(set.union(*ports)) == 3
    assert len({get_job_id(host_with(launch(0, 8, 4), each)) for each in launches}) == 3


def test_no_two_steps_of_a_job_share_a_port_and_none_is_ephemeral():
    ports = {port(by.srun(0, 2), {"SLURM_STEP_ID": step}) for step in range(500)}
    assert len(ports) == 500
    assert all(20000 <= each < 29000 for each in ports)


def test_mpich_runs_differ_by_where_mpiexec_listens():
    def proxy(listener, node):
        return descendant_of("hydra_pmi_proxy", "--control-port", listener, "--proxy-id", str(node))

    first = port(by.hydra(0, 2, 1), files=proxy("login:40001", 0))
    assert port(by.hydra(1, 2, 1), files=proxy("login:40001", 1)) == first
    assert port(by.hydra(0, 2, 1), files=proxy("login:40002", 0)) != first


@pytest.mark.parametrize("launch", [by.plain, by.hydra, by.lightning])
def test_without_any_id_the_port_is_torchs_usual_one(launch):
    assert port(launch(1, 2)) == 29500


def test_under_torchrun_no_port_is_made_up():
    assert port(by.torchrun(1, 2), {"MASTER_PORT": None}) is None

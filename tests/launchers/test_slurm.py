import pytest
from hypothesis import given
from hypothesis import strategies as st

from accelerators import Ranks
from accelerators.launchers._hostlist import node_names, task_counts
from support.launchers import descendant_of, ranks_of, sbatch, srun

pytestmark = pytest.mark.quick


def test_a_batch_script_is_one_process():
    assert ranks_of(sbatch(4)) == Ranks()


@pytest.mark.parametrize("step", [4294967290, -6])
def test_an_interactive_shell_is_one_process(step):
    assert ranks_of(srun(0, 1), {"SLURM_NTASKS": 4, "SLURM_STEP_ID": step}) == Ranks()


def test_a_batch_script_submitted_from_a_step_is_one_process():
    assert ranks_of(srun(0, 4), files=descendant_of("slurmstepd", "[813.batch]")) == Ranks()
    assert ranks_of(srun(0, 4), files=descendant_of("slurmstepd", "[813.0]")).world_size == 4


def test_the_step_counts_and_not_the_job():
    ranks = ranks_of(srun(1, 2), {"SLURM_NTASKS": 16, "SLURM_TASKS_PER_NODE": "8(x2)"})
    assert (ranks.world_size, ranks.local_world_size) == (2, 2)


def test_uneven_nodes():
    step = {"SLURM_STEP_NUM_TASKS": 11, "SLURM_STEP_TASKS_PER_NODE": "4(x2),3", "SLURM_STEP_NODELIST": "r-[07-08],s"}
    ranks = ranks_of(srun(9, 12, 4), step)
    assert (ranks.local_rank, ranks.local_world_size, ranks.node_rank, ranks.master_addr) == (1, 3, 2, "r-07")


@pytest.mark.parametrize("rank", [0, 3])
def test_a_container_without_the_steps_lists(rank):
    dropped = dict.fromkeys(("SLURM_STEP_NUM_TASKS", "SLURM_STEP_TASKS_PER_NODE", "SLURM_STEP_NODELIST"))
    ranks = ranks_of(srun(rank, 4, 2), dropped)
    assert (ranks.rank, ranks.world_size, ranks.local_world_size, ranks.master_addr) == (rank, 4, None, None)


def test_a_heterogeneous_step_follows_its_components_and_not_its_sorted_lists():
    step = {
        "SLURM_HET_SIZE": 2,
        "SLURM_JOB_NODELIST_HET_GROUP_0": "z1",
        "SLURM_JOB_NODELIST_HET_GROUP_1": "a1",
        "SLURM_STEP_NODELIST": "a1,z1",
        "SLURM_STEP_TASKS_PER_NODE": "3,1",
        "SLURM_GTIDS": "1,2,3",
        "SLURM_LOCALID": 2,
    }
    ranks = ranks_of(srun(3, 4, 2), step)
    assert (ranks.master_addr, ranks.local_world_size, ranks.node_rank) == ("z1", 3, 1)


@pytest.mark.parametrize(
    ("text", "names"),
    [
        ("login.example.org", "login.example.org"),
        ("a,b", "a b"),
        ("n[01-03,07],gpu[1-2]-ib", "n01 n02 n03 n07 gpu1-ib gpu2-ib"),
        ("n[9-10]", "n9 n10"),
        ("n[099-100]", "n099 n100"),
        ("r[0-1]_b[4,6]", "r0_b4 r0_b6 r1_b4 r1_b6"),
        ("ip-10-0-1-[5,17]", "ip-10-0-1-5 ip-10-0-1-17"),
    ],
)
def test_node_lists(text, names):
    assert node_names(text) == names.split()


WORDS = st.text("abz-_.", min_size=1, max_size=4)


@given(st.lists(st.tuples(WORDS, st.integers(0, 120), st.integers(0, 3), st.integers(1, 4), WORDS), min_size=1))
def test_compressed_nodes_expand_again(groups):
    text = ",".join(f"{a}[{low:0{width}}-{low + more:0{width}}]{z}" for a, low, more, width, z in groups)
    names = [a + str(low + n).zfill(width) + z for a, low, more, width, z in groups for n in range(more + 1)]
    assert node_names(text) == names


@given(st.lists(st.tuples(st.integers(1, 64), st.integers(1, 5)), min_size=1))
def test_compressed_counts_expand_again(runs):
    text = ",".join(f"{count}(x{nodes})" if nodes > 1 else str(count) for count, nodes in runs)
    assert task_counts(text) == [count for count, nodes in runs for _ in range(nodes)]

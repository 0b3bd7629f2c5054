"""A malformed or contradictory variable is a LauncherError that quotes it."""

import contextlib

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from accelerators import LauncherError
from support import launchers as by
from support.launchers import ranks_of

pytestmark = pytest.mark.quick

LAUNCHES = [by.torchrun, by.srun, by.openmpi, by.hydra, by.mvapich, by.pals, by.jsrun, by.plain, by.deepspeed, by.pmi]
NOT_IDENTITY = ("_ID", "NODELIST", "ADDR", "NAMESPACE", "NTASKS", "ENVIRONMENT", "WORLD_NODE_RANK")
STEP = by.srun(6, 8, 4)


def refusal(*variables):
    with pytest.raises(LauncherError) as caught:
        ranks_of(*variables)
    return str(caught.value)


@pytest.mark.parametrize("launch", [*LAUNCHES, by.lightning, by.xla_spawn])
def test_malformed_numbers(launch):
    variables = launch(1, 4) | {"MASTER_PORT": 29500}
    for name in [name for name in variables if not name.endswith(NOT_IDENTITY)]:
        for value in ("two", "-1", "1.0", "1_0", "\u0661", "$SLURM_PROCID", "9" * 30):
            assert f"{name}={value!r}" in refusal(variables, {name: value})


@pytest.mark.parametrize(
    ("variables", "change", "also_quoted"),
    [
        (by.torchrun(0, 2), {"RANK": 2}, "WORLD_SIZE='2'"),
        (by.torchrun(0, 2), {"WORLD_SIZE": 0}, "RANK='0'"),
        (by.torchrun(0, 2), {"WORLD_SIZE": 2**31}, "RANK='0'"),
        (by.torchrun(0, 4, 2), {"LOCAL_RANK": 2}, "LOCAL_WORLD_SIZE='2'"),
        (by.torchrun(0, 2), {"LOCAL_WORLD_SIZE": 4}, "WORLD_SIZE='2'"),
        (by.torchrun(0, 2), {"MASTER_PORT": 65536}, "from 1 to 65535"),
        (by.plain(0, 2), {"MASTER_PORT": 0}, "from 1 to 65535"),
        (by.plain(0, 2), {"NODE_RANK": 1}, "LOCAL_WORLD_SIZE='2'"),
        (by.openmpi(0, 2), {"OMPI_COMM_WORLD_RANK": 5}, "OMPI_COMM_WORLD_SIZE='2'"),
        (by.hydra(0, 2), {"MPI_LOCALNRANKS": 3}, "PMI_SIZE='2'"),
        (by.lightning(0, 8, 4), {"NODE_RANK": 1}, "LOCAL_WORLD_SIZE must say"),
        (by.srun(0, 1) | {"RANK": 1}, {"WORLD_SIZE": "4.0"}, "not a whole number"),
        (STEP, {"SLURM_STEP_TASKS_PER_NODE": "4,3"}, "SLURM_STEP_NUM_TASKS='8'"),
        (STEP, {"SLURM_NODEID": 2}, "SLURM_STEP_TASKS_PER_NODE='4(x2)'"),
        (STEP, {"SLURM_STEP_TASKS_PER_NODE": "4(x"}, "a repeat such as"),
        (STEP, {"SLURM_STEP_TASKS_PER_NODE": "1(x99999999999)"}, "more than"),
        (STEP, {"SLURM_STEP_NODELIST": "c[1-2"}, "brackets"),
        (STEP, {"SLURM_STEP_NODELIST": "c[2-1]"}, "rising range"),
        (STEP, {"SLURM_STEP_NODELIST": ","}, "no node"),
        (STEP, {"SLURM_STEP_NODELIST": "c[0-99999999999]"}, "more than"),
        (STEP, {"SLURM_STEP_NODELIST": "c[0-9999]r[0-9999]"}, "more than"),
    ],
)
def test_contradictions(variables, change, also_quoted):
    message = refusal(variables, change)
    assert all(f"{name}='{value}'" in message for name, value in change.items())
    assert also_quoted in message


@pytest.mark.parametrize(
    ("variables", "missing"),
    [
        ({"RANK": 1}, "WORLD_SIZE"),
        ({"WORLD_SIZE": 2}, "RANK"),
        ({"LOCAL_RANK": 1}, "RANK and WORLD_SIZE"),
        ({"TORCHELASTIC_RUN_ID": "none"}, "RANK and WORLD_SIZE"),
        ({"OMPI_COMM_WORLD_RANK": 0}, "OMPI_COMM_WORLD_SIZE"),
        ({"PMIX_RANK": 1}, "WORLD_SIZE"),
        ({"PMI_ID": 0, "MPI_LOCALRANKID": 0}, "WORLD_SIZE"),
        (by.pals(0, 8, 4) | {"PMI_SIZE": None}, "WORLD_SIZE"),
    ],
)
def test_half_an_identity_is_never_a_world_of_one(variables, missing):
    assert f"needs {missing}," in refusal(variables)


def test_a_long_value_is_cut_short():
    assert len(refusal(by.plain(0, 2), {"RANK": "7" * 100_000})) < 400


def pieces(*words):
    return st.lists(st.sampled_from(words), max_size=10).map("".join) | st.text(max_size=20)


@settings(max_examples=200)
@given(nodes=pieces("n", "[", "]", "-", ",", "0", "12", "99999999999", " ", "[1-3]"))
def test_any_node_list(nodes):
    with contextlib.suppress(LauncherError):
        address = ranks_of(STEP, {"SLURM_STEP_NODELIST": nodes}).master_addr
        assert not set(address) & set("[], ") if nodes.strip() else address is None


@settings(max_examples=200)
@given(counts=pieces("4", "0", "8", ",", "(x", ")", "(x2)", "99999999999", " "))
def test_any_task_counts(counts):
    with contextlib.suppress(LauncherError):
        assert ranks_of(STEP, {"SLURM_STEP_TASKS_PER_NODE": counts}).local_world_size in (None, *range(3, 9))


ALL_LAUNCHES = [launch(1, 4, 2) for launch in (*LAUNCHES, by.lightning, by.xla_spawn, by.ray)]
NAMES = [
    *sorted({name for variables in ALL_LAUNCHES for name in variables}),
    *("SLURM_HET_SIZE", "SLURM_GTIDS", "PET_NNODES", "PMI_ID", "PMIX_RANK", "PBS_NODEFILE", "LSB_DJOB_RANKFILE"),
    *("TPU_PROCESS_ADDRESSES", "CLOUD_TPU_TASK_ID", "ACCELERATORS_LAUNCHER"),
]


@settings(max_examples=300)
@given(
    launches=st.lists(st.sampled_from(ALL_LAUNCHES), max_size=3),
    damage=st.dictionaries(st.sampled_from(NAMES), st.none() | st.integers(-1, 5) | st.text(max_size=5), max_size=8),
)
def test_any_mixture_of_variables(launches, damage):
    with contextlib.suppress(LauncherError):
        ranks = ranks_of(*launches, damage)
        assert 0 <= ranks.rank < ranks.world_size

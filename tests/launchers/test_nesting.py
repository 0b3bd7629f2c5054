"""The innermost launcher wins, and every identity field comes from it."""

import dataclasses

import pytest

from support import launchers as by
from support.launchers import ranks_of

pytestmark = pytest.mark.quick

POD = {"RANK": 1, "WORLD_SIZE": 2, "PET_NNODES": 2}

NESTINGS = {
    "torchrun in srun": (by.srun(1, 2, 1), by.torchrun(6, 8, 4)),
    "torchrun in Open MPI": (by.openmpi(1, 2, 1), by.torchrun(6, 8, 4)),
    "torchrun in Hydra": (by.hydra(1, 2, 1), by.torchrun(6, 8, 4)),
    "torchrun in a pod": (POD, by.torchrun(6, 8, 4)),
    "torchrun of one in srun": (by.srun(3, 4), by.torchrun(0, 1)),
    "torchrun in a batch script": (by.sbatch(4), by.torchrun(1, 2)),
    "Open MPI through srun": (by.srun(1, 2, 1), by.openmpi(6, 8, 4)),
    "Open MPI in a batch script": (by.sbatch(4), by.openmpi(1, 2)),
    "Open MPI in a pod": (POD, by.openmpi(6, 8, 4)),
    "Hydra through srun": (by.srun(1, 2, 1), by.hydra(6, 8, 4)),
    "MVAPICH's Hydra": (by.hydra(6, 8, 4), by.mvapich(6, 8, 4)),
    "jsrun with Open MPI's variables": (by.openmpi(1, 2), by.jsrun(1, 2)),
    "srun with pmi2": (by.pmi(6, 8), by.srun(6, 8, 4)),
    "srun with cray_shasta": (by.pals(6, 8, 4), by.srun(6, 8, 4)),
    "srun with a wrapper for oneCCL": ({"MPI_LOCALRANKID": 2}, by.srun(6, 8, 4)),
    "srun after exporting WORLD_SIZE": ({"WORLD_SIZE": 8}, by.srun(6, 8, 4)),
    "srun after exporting another WORLD_SIZE": ({"WORLD_SIZE": 16}, by.srun(6, 8, 4)),
    "srun after exporting the batch script's ranks": (by.plain(0, 8, 4), by.srun(6, 8, 4)),
    "srun in an image that sets a world of one": (by.plain(0, 1), by.srun(6, 8, 4)),
    "spawning by hand in srun": (by.srun(1, 2, 1), by.plain(6, 8, 4)),
    "a sweep of small jobs in srun": (by.srun(3, 4), by.plain(1, 2)),
    "DeepSpeed in as many tasks as it has ranks": (by.srun(0, 2), by.deepspeed(1, 2)),
    "Ray started by srun": (by.srun(0, 2, 1), by.ray(1, 2)),
    "a lone Ray worker in srun": (by.srun(1, 2, 1), by.ray(0, 1)),
    "Lightning in one task": (by.srun(0, 1), by.lightning(1, 2)),
    "torch_xla in one task": (by.srun(0, 1), by.xla_spawn(1, 2)),
    "torch_xla's variables under torchrun": (by.xla_spawn(6, 8, 4), by.torchrun(6, 8, 4)),
    "torch_xla's variables under srun": (by.xla_spawn(6, 8, 4), by.srun(6, 8, 4)),
    "torch_xla's variables under Ray": (by.xla_spawn(6, 8, 4), by.ray(6, 8, 4)),
}


@pytest.mark.parametrize(("other", "winner"), NESTINGS.values(), ids=NESTINGS)
def test_the_other_launcher_changes_nothing(other, winner):
    nested, alone = ranks_of(other, winner), ranks_of(winner)
    assert alone.launcher != "none"
    assert dataclasses.replace(nested, master_port=alone.master_port) == alone


def test_all_tasks_disregard_the_batch_scripts_rank():
    """Rank 0 cannot tell that RANK=0 is stale, but must not use another port than its peers."""
    tasks = [ranks_of(by.plain(0, 4), by.srun(rank, 4)) for rank in range(4)]
    assert [ranks.rank for ranks in tasks] == [0, 1, 2, 3]
    assert len({(ranks.launcher, ranks.master_port) for ranks in tasks}) == 1


def test_three_deep():
    assert ranks_of(by.srun(1, 2, 1), by.openmpi(1, 2, 1), by.torchrun(6, 8, 4)) == ranks_of(by.torchrun(6, 8, 4))

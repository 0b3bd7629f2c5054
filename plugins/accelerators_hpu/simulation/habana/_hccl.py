"""Stands in for `habana_frameworks.torch.distributed.hccl`, after torch/distributed/hccl/__init__.py."""

import os

from accelerators_hpu.simulation.habana import _group

_FROM_MPI = {
    "WORLD_SIZE": "OMPI_COMM_WORLD_SIZE",
    "RANK": "OMPI_COMM_WORLD_RANK",
    "LOCAL_RANK": "OMPI_COMM_WORLD_LOCAL_RANK",
}


def initialize_distributed_hpu(
    world_size: int | None = None, rank: int | None = None, local_rank: int | None = None
) -> tuple[int, int, int]:
    """The arguments count only if all three are given."""
    if None in (world_size, rank, local_rank):
        _setup_environment_from_mpi()
    else:
        os.environ.update(WORLD_SIZE=str(world_size), RANK=str(rank), LOCAL_RANK=str(local_rank))
    world_size = int(os.environ.get("WORLD_SIZE", 1))
    rank, local_rank = (int(os.environ.get(name, -1)) for name in ("RANK", "LOCAL_RANK"))
    if "HLS_MODULE_ID" not in os.environ and local_rank != -1 and world_size != 1:
        _setup_module_id(local_rank)
    if rank != -1:
        os.environ["ID"] = str(rank)
    return world_size, rank, local_rank


def _setup_environment_from_mpi() -> None:
    if os.environ.keys() >= _FROM_MPI.keys():
        return
    if os.environ.keys() >= set(_FROM_MPI.values()):
        os.environ.update({name: os.environ[source] for name, source in _FROM_MPI.items()})
    os.environ.setdefault("MASTER_ADDR", "localhost")
    os.environ.setdefault("MASTER_PORT", "12345")


def _setup_module_id(local_rank: int) -> None:
    if (visible := os.environ.get("HABANA_VISIBLE_MODULES")) is None:
        os.environ["HLS_MODULE_ID"] = str(local_rank)
    elif local_rank <= visible.count(","):
        os.environ["HLS_MODULE_ID"] = visible.split(",")[local_rank]
    else:
        raise AssertionError(f"There is not enough devices: HABANA_VISIBLE_MODULES has no entry {local_rank}")


int(os.environ.get("PT_HPU_LAZY_MODE", 0))  # The vendor's import fails here on a mode that is no number.
initialize_distributed_hpu()
_group.HcclGroup.register()

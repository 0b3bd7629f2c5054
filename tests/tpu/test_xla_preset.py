"""Plain torch and torch_xla on tpu-v4-xla, started the vendor's way, going wrong as they would on a TPU."""

import math
import os

import pytest
import torch
import torch.distributed as dist
from torch.utils.checkpoint import checkpoint

from accelerators import get_device
from support.ranks import Job, on_ranks
from support.scripts import run_script, run_script_ranks

PRESET = "tpu-v4-xla"
RANK = int(os.environ.get("RANK", 0))
pytestmark = pytest.mark.xla


def start_the_vendors_way():
    import torch_xla  # noqa: F401

    dist.init_process_group("xla", init_method="xla://")


VENDORS_WAY = {"env": {"TORCHELASTIC_RUN_ID": "none", "TPU_PROCESS_BOUNDS": "1,2,1"}, "setup": start_the_vendors_way}
under_torchrun = on_ranks(PRESET, **VENDORS_WAY)


@under_torchrun
def test_the_import_finds_a_tpu():
    import torch_xla
    import torch_xla.core.xla_model as xm
    import torch_xla.runtime as xr

    assert (xr.device_type(), os.environ["TPU_MEGACORE"]) == ("TPU", "megacore_dense")
    assert (xm.xla_device_hw(torch_xla.device()), xm.xla_device_kind()) == ("TPU", "TPU v4")


@under_torchrun
def test_the_backends_rank_is_not_the_launchers():
    import torch_xla.runtime as xr

    assert (dist.get_rank(), dist.get_world_size(), xr.local_ordinal()) == (1 - RANK, 2, RANK)


@under_torchrun
def test_sums_cross_processes():
    import torch_xla.core.xla_model as xm

    assert xm.all_reduce(xm.REDUCE_SUM, torch.tensor([RANK + 1.0], device="xla")).item() == 3
    assert xm.rendezvous("names", b"ab"[RANK : RANK + 1]) == [b"b", b"a"]


@under_torchrun
def test_the_other_collectives_go_by_ordinal():
    import torch_xla.core.xla_model as xm

    ordinal = dist.get_rank()
    own = torch.tensor([1.0, 2.0], device="xla") + 10 * ordinal
    assert xm.all_gather(own, pin_layout=False).tolist() == [1, 2, 11, 12]
    assert xm.reduce_scatter(xm.REDUCE_SUM, own, 1.0, 0, 2).tolist() == [[12], [14]][ordinal]
    assert xm.all_to_all(own, 0, 0, 2).tolist() == [[1, 11], [2, 12]][ordinal]
    assert xm.collective_permute(own, [[0, 1]]).tolist() == [[0, 0], [1, 2]][ordinal]


@under_torchrun
def test_average_raises():
    with pytest.raises(ValueError, match="Invalid reduce op"):
        dist.all_reduce(torch.ones(1, device="xla"), dist.ReduceOp.AVG)


@under_torchrun
def test_barrier_waits_for_nobody():
    if RANK == 0:
        assert dist.barrier(async_op=True).wait()


@under_torchrun
def test_broadcast_is_a_sum_that_the_receivers_buffer_can_poison():
    values = torch.tensor([1.0, -0.0] if dist.get_rank() == 0 else [math.inf, 0.0]).to("xla")
    dist.broadcast(values, src=0)
    poisoned, zero = values.tolist()
    assert math.isnan(poisoned)
    assert math.copysign(1, zero) == 1


@under_torchrun
def test_objects_cannot_travel():
    with pytest.raises(RuntimeError, match="not an XLA tensor"):
        dist.all_gather_object([None, None], RANK)


@under_torchrun
def test_ranks_that_run_different_collectives_fail():
    with pytest.raises(RuntimeError, match="different collectives"):
        dist.all_reduce(torch.ones(RANK + 1, device="xla"))


@under_torchrun
def test_moving_a_module_unties_its_weights():
    model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 2))
    model[1].weight = model[0].weight
    model.to("xla")
    assert model[1].weight is not model[0].weight


@under_torchrun
def test_torchs_seed_does_not_reach_the_device():
    draws = []
    for _ in range(2):
        torch.manual_seed(0)
        draws.append(torch.rand(4, device="xla").tolist())
    assert draws[0] != draws[1]


@under_torchrun
def test_torchs_checkpoint_raises():
    with pytest.raises(AttributeError, match="xla"):
        checkpoint(torch.relu, torch.ones(1, device="xla", requires_grad=True), use_reentrant=False)


@under_torchrun
def test_the_vendors_group_is_adopted():
    with get_device().init_process_group() as group:
        assert (group.rank, group.ranks.rank) == (1 - RANK, RANK)
        assert group.all_gather_object(RANK) == [1, 0]
    assert dist.is_initialized()


def test_ranks_that_nothing_bound_to_a_chip_fight_over_it_and_a_later_mask_does_not_help():
    script = """
        import json, os, torch, torch_xla
        torch.distributed.init_process_group("gloo")
        torch.ones(1, device="xla")
        os.environ["TPU_VISIBLE_CHIPS"] = os.environ["LOCAL_RANK"]
        try:
            outcome = f"holds {torch_xla.device_count()} chips"
        except RuntimeError as error:
            outcome = str(error)
        torch.distributed.barrier()
        print(json.dumps(outcome))
    """
    loser, winner = sorted(rank.json() for rank in run_script_ranks(script, [{}, {}], preset=PRESET))
    assert "already in use" in loser
    assert winner == "holds 4 chips"


def test_torch_xlas_own_launcher_works(tmp_path):
    Job(PRESET, **VENDORS_WAY).close()  # It holds torch_xla's fixed port.
    script = tmp_path / "launch.py"
    script.write_text(
        "import torch, torch_xla\n"
        "from accelerators import get_device\n"
        "def main(ordinal):\n"
        "    with get_device().init_process_group() as group:\n"
        "        assert (group.rank, group.ranks.launcher) == (ordinal, 'torch_xla')\n"
        "        gathered = group.all_gather(torch.tensor([group.ranks.rank], device='xla')).tolist()\n"
        "        if ordinal == 0:\n"
        "            print(gathered, flush=True)\n"
        "if __name__ == '__main__':\n"
        "    torch_xla.launch(main)\n"
    )
    assert run_script(script, preset=PRESET, env={"TPU_PROCESS_BOUNDS": "1,2,1"}).json() == [1, 0]


@on_ranks(full=["tpu-v4-xla"], env={"TPU_PROCESS_ADDRESSES": "local", "CLOUD_TPU_TASK_ID": 0})
def test_a_job_starts_under_kaggles_variables(device, group):
    assert group.all_reduce(device.to(torch.ones(1))).item() == group.world_size

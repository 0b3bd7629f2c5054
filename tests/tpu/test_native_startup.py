"""Ways to start torch-tpu's runtime. It starts once per process, so each test has a new one."""

import os

import pytest
import torch

from accelerators import PlacementError, RendezvousError, get_device
from support.ranks import free_port, on_ranks, rank_env, results_of_ranks

PRESET = "tpu-v6e-native"
in_a_new_process = on_ranks(PRESET, world_size=1, fresh=True)
pytestmark = [
    pytest.mark.presets,
    pytest.mark.skipif(torch.__version__ < "2.11", reason="torch-tpu needs torch 2.11"),
]


def become_rank(rank, size):
    os.environ.update({name: str(value) for name, value in rank_env(rank, size, free_port()).items()})


@in_a_new_process
def test_plain_torchrun_lacks_the_launch_variables_and_setting_them_later_is_too_late():
    become_rank(0, 1)
    with pytest.raises(RuntimeError, match=r"missing required .* TORCH_TPU_TOPOLOGY"):
        torch.manual_seed(0)
    os.environ.update(TORCH_TPU_TOPOLOGY="1,1,1", TORCH_TPU_SLICEBUILDER_ADDRESSES="localhost:8070")
    with pytest.raises(RuntimeError, match="missing required"):
        torch.ones(1, device="tpu")


@in_a_new_process
def test_one_process_under_a_launcher_starts_on_a_chip_of_two_cores(monkeypatch):
    from accelerators_tpu._hardware import _BY_DEVICE_ID

    monkeypatch.setitem(_BY_DEVICE_ID, "0x006f", _BY_DEVICE_ID["0x0076"])  # The preset's chips pass for 7x.
    become_rank(0, 1)
    device = get_device()
    with device.init_process_group() as group:
        assert group.all_reduce(device.to(torch.ones(1))).item() == 1
    assert (device.probe().model, os.environ["WORLD_SIZE"], os.environ.get("TORCH_TPU_TOPOLOGY")) == (
        "TPU 7x",
        "1",
        None,
    )


def take_a_chip(store):
    store = torch.distributed.FileStore(str(store), 2)
    try:
        return torch.ones(1, device="tpu").device.type
    except RuntimeError as error:
        return str(error)
    finally:
        store.set(os.environ["OMPI_COMM_WORLD_RANK"], "tried")
        store.wait(["0", "1"])


def test_two_ranks_under_mpirun_both_take_chip_zero(tmp_path):
    common = dict.fromkeys(rank_env(0, 2, 0)) | {"MASTER_PORT": free_port(), "TPU_VISIBLE_DEVICES": "0,1"}
    common |= {"OMPI_COMM_WORLD_SIZE": 2, "OMPI_COMM_WORLD_LOCAL_SIZE": 2}
    envs = [common | {"OMPI_COMM_WORLD_RANK": rank, "OMPI_COMM_WORLD_LOCAL_RANK": rank} for rank in range(2)]
    found = results_of_ranks(take_a_chip, 2, tmp_path / "store", preset=PRESET, env=envs)
    assert sorted((each == "tpu", "already in use" in each) for each in found) == [(False, True), (True, False)]


@in_a_new_process
def test_importing_torch_loads_the_stack_but_not_the_runtime():
    assert hasattr(torch, "tpu")
    assert not torch.tpu.is_initialized()


@in_a_new_process
def test_a_world_of_one_works_under_a_launcher():
    become_rank(0, 1)
    with get_device().init_process_group() as group:
        assert group.all_reduce(torch.ones(1, device="tpu")).item() == 1


@in_a_new_process
def test_a_runtime_that_already_runs_in_the_right_place_is_kept():
    torch.manual_seed(0)
    assert get_device().to(torch.ones(1)).device == torch.device("tpu:0")


@in_a_new_process
def test_a_runtime_that_already_runs_on_another_chip_is_refused():
    os.environ["TPU_VISIBLE_CHIPS"] = "2"  # The vendor overwrites this one.
    torch.manual_seed(0)
    with pytest.raises(PlacementError, match=r"already started .* on chip 2.* torch\.manual_seed"):
        get_device().activate()


@in_a_new_process
def test_several_ranks_must_rendezvous_before_they_use_the_device():
    become_rank(0, 4)
    with pytest.raises(RendezvousError, match="init_process_group"):
        get_device().to(torch.ones(1))


@in_a_new_process
def test_a_group_that_the_script_started_is_no_rendezvous():
    become_rank(0, 4)
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    with pytest.raises(RendezvousError, match="have not exchanged their TPU addresses"):
        get_device().to(torch.ones(1))


@in_a_new_process
def test_one_process_on_a_host_of_a_larger_slice_waits_for_no_other():
    os.environ["TPU_HOST_BOUNDS"] = "2,2,1"
    assert get_device().to(torch.ones(1)).item() == 1


@on_ranks(PRESET, world_size=1, fresh=True, env={"TORCH_DEVICE_BACKEND_AUTOLOAD": 0})
def test_the_plugin_loads_the_stack_when_autoloading_is_off():
    assert not hasattr(torch, "tpu")
    assert str(get_device().to(torch.ones(1)).device) == "tpu:0"

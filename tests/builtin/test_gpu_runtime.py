"""The checks around starting a GPU's runtime. torch's answers are mocked: this tests our decisions, not CUDA."""

from datetime import timedelta
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from accelerators import DeviceUnavailableError, DTypeError, PlacementError, Ranks, get_device
from support.gpus import ARC_B580, CUDA, XPU, intel, local_rank, machine, nvidia, nvidia_uuid

pytestmark = pytest.mark.quick

SET_BY_THE_SCRIPT = {"initial_env": {}}


@pytest.fixture
def start(monkeypatch):
    """Starts a device on a runtime that sees `count` GPUs and gives those answers. Returns the runtime."""

    def start(device, ranks, count, **answers):
        runtime = mock.create_autospec(getattr(torch, device.name))
        for function, answer in ({"is_initialized": False} | answers).items():
            getattr(runtime, function).return_value = answer
        monkeypatch.setattr(torch, device.name, runtime)
        monkeypatch.setattr(torch._C, f"_{device.name}_getDeviceCount", lambda: count, raising=False)
        monkeypatch.setattr(torch, "ones", lambda size, device: torch.zeros(size))
        device.load_runtime(ranks, device.place(ranks))
        return runtime

    return start


def cuda(*parts, **env):
    return get_device(host=machine(nvidia(2), CUDA, *parts, **env))


def test_the_ranks_gpu_becomes_current(start):
    start(cuda(), local_rank(1, 2), 2).set_device.assert_called_once_with(1)


def test_the_runtime_sees_fewer_gpus_than_files_do(start):
    with pytest.raises(PlacementError, match="needs cuda:1, but the runtime sees 1"):
        start(cuda(), local_rank(1, 2), 1)


@pytest.mark.parametrize(("count", "gpu", "late"), [(1, 1, False), (2, 1, True), (1, 0, True)])
def test_a_mask_that_the_script_set(start, count, gpu, late):
    device = cuda(SET_BY_THE_SCRIPT, CUDA_VISIBLE_DEVICES=1)
    properties = SimpleNamespace(uuid=nvidia_uuid(gpu).removeprefix("GPU-"))
    if late:
        with pytest.raises(PlacementError, match="became '1' after the cuda runtime had read it"):
            start(device, Ranks(), count, get_device_properties=properties)
    else:
        start(device, Ranks(), count, get_device_properties=properties).set_device.assert_called_once_with(0)


def test_a_started_runtime_moves_only_while_it_holds_nothing(start):
    started = {"is_initialized": True, "current_device": 0}
    start(cuda(), local_rank(1, 2), 2, **started, memory_allocated=0).set_device.assert_called_once_with(1)


@pytest.mark.parametrize(("rank", "current", "held"), [(1, 0, 512), (0, 1, 0)])
def test_a_process_that_works_on_another_gpu(start, rank, current, held):
    with pytest.raises(PlacementError, match=f"already works on cuda:{current}"):
        start(cuda(), local_rank(rank, 2), 2, is_initialized=True, current_device=current, memory_allocated=held)


def test_the_xpu_runtime_has_the_last_word_on_float64(start):
    device = get_device(host=machine(intel(ARC_B580), XPU))
    assert not device.dtypes.replaced
    start(device, Ranks(), 1, get_device_properties=SimpleNamespace(has_fp64=False))
    assert device.dtypes.replaced["float64"] == "float32"


def test_a_torch_without_nccl(monkeypatch):
    monkeypatch.setattr(torch.distributed, "is_nccl_available", lambda: False)
    with pytest.raises(DeviceUnavailableError, match="built without the nccl backend"):
        cuda().start_backend(torch.distributed.HashStore(), Ranks(), timedelta(seconds=1))


def test_a_gpu_without_bfloat16(monkeypatch):
    device = cuda()
    monkeypatch.setattr(device, "activate", lambda: None)
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation=True: False)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "Tesla K80")
    with pytest.raises(DTypeError, match=r"Tesla K80 has no bfloat16. Use autocast\(torch.float16\)"):
        device.autocast()


@pytest.mark.parametrize(("mask", "explained"), [("1", True), ("0,1", False)])
def test_nccl_failing_with_one_gpu_for_each_slurm_task_names_the_flags(mask, explained, monkeypatch):
    dist, device = torch.distributed, cuda(CUDA_VISIBLE_DEVICES=mask)
    monkeypatch.setattr(type(device), "torch_device", "cuda:0")
    monkeypatch.setattr(dist, "is_nccl_available", lambda: True)
    monkeypatch.setattr(dist, "init_process_group", mock.Mock(side_effect=dist.DistBackendError("invalid ordinal")))
    with pytest.raises(Exception, match="invalid ordinal") as caught:
        device.start_backend(None, Ranks(1, 2, 1, 2, launcher="slurm"), timedelta(seconds=1))
    assert ("--gres-flags=allow-task-sharing" in str(caught.value)) == explained

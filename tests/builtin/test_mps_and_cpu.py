import sys

import pytest

from accelerators import Placement, get_device
from support.gpus import CUDA, ROCM, XPU, choice, device_on, files, local_rank, machine

pytestmark = pytest.mark.quick


def mac(version, torch="2.9.0"):
    listing = f"<dict>\n\t<key>ProductVersion</key>\n\t<string>{version}</string>\n</dict>"
    system = files(text={"/System/Library/CoreServices/SystemVersion.plist": listing})
    return system | {"platform": "darwin", "machine": "arm64", "packages": {"torch": torch}}


def test_apple_silicon():
    device = get_device(host=machine(mac("15.1")))
    assert (device.name, device.distributed_backend, device.probe().count) == ("mps", "gloo", 1)
    assert device.dtypes.replaced == {"float64": "float32", "complex128": "complex64"}
    assert not device.dtypes.reducible | device.dtypes.gatherable | device.dtypes.broadcastable


def test_two_ranks_on_a_mac_get_one_id_for_the_rendezvous_to_refuse():
    first, second = (get_device(host=machine(mac("15.1"))).place(local_rank(rank, 2)) for rank in range(2))
    assert first.device == second.device == "mps:0"
    assert first.unique_id == second.unique_id is not None


@pytest.mark.parametrize(
    ("macos", "torch", "dtype"),
    [
        ("14.0", "2.6.0", "bfloat16"),
        ("10.16", "2.13.0", "bfloat16"),
        ("13.6", "2.8.0", "float16"),
        ("15", "2.5.1", "float16"),
    ],
)
def test_mps_autocast(macos, torch, dtype):
    assert get_device("mps", host=machine(mac(macos, torch))).dtypes.autocast == dtype


@pytest.mark.parametrize(
    ("macos", "torch", "remedy"),
    [("12.7.6", "2.5.1", "macOS 13."), ("12.2.1", "2.9.0", "macOS 14."), ("13.7", "2.9.0", "14, or install torch 2.8")],
)
def test_a_macos_that_is_too_old_for_this_torch_warns(macos, torch, remedy):
    name, [warning] = choice(machine(mac(macos, torch)))
    assert name == "cpu"
    assert f"macOS {macos} is too old" in warning
    assert remedy in warning


@pytest.mark.parametrize("part", [mac("15.1") | {"machine": "x86_64"}, {"machine": "aarch64"}, CUDA, ROCM, XPU])
def test_a_machine_without_a_gpu_quietly_gets_the_cpu(part):
    assert choice(machine(part)) == ("cpu", [])
    assert {device_on(machine(part), name).probe().status for name in ("cuda", "xpu", "mps")} == {"no_hardware"}


def test_the_cpu_takes_any_number_of_ranks():
    device = get_device(host=machine())
    assert (device.distributed_backend, device.place(local_rank(99, 100))) == ("gloo", Placement("cpu"))


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_cpu_memory_is_the_process_and_the_machine():
    import torch

    cpu = get_device("cpu")
    before = cpu.memory()
    block = torch.ones(2**24)
    after = cpu.memory()
    assert after.used - before.used > block.nbytes / 2
    assert after.used <= after.peak < after.total

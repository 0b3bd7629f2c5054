import pytest

from accelerators import DeviceUnavailableError, PlacementError, Ranks, get_device
from support.gpus import (
    CUDA,
    choice,
    denied,
    device_on,
    files,
    local_rank,
    machine,
    nvidia,
    nvidia_uuid,
    pci,
    visible,
)

pytestmark = pytest.mark.quick

MIG = "MIG-0b1d2c3e-0000-5000-8000-000000000001"
OLD_MIG = f"MIG-{nvidia_uuid(0)}/1/0"
WSL = files("/dev/dxg", "/usr/lib/wsl/lib/libcuda.so.1")


def sandbox(*minors):
    """gVisor, and containers that hide /proc/driver and /sys."""
    return files("/dev/nvidiactl", "/dev/nvidia-uvm", *(f"/dev/nvidia{minor}" for minor in minors))


def cuda(*parts, **env):
    return device_on(machine(CUDA, *parts, **env), "cuda")


def test_a_server():
    device = get_device(host=machine(nvidia(4), CUDA))
    probe = device.probe()
    assert (device.name, device.device_type, device.distributed_backend) == ("cuda", "cuda", "nccl")
    assert (probe.count, probe.model, probe.stack) == (4, "NVIDIA A100", "cuda")
    placement = device.place(Ranks(6, 8, 2, 4))
    assert (placement.device, placement.unique_id, placement.env) == ("cuda:2", nvidia_uuid(2), {})


@pytest.mark.parametrize(
    ("mask", "expected"),
    [
        *((mask, "hidden") for mask in ("", " ", '""', "-1", "-1,0", "none", "NoDevFiles")),
        *((mask, "broken") for mask in ("one,2", "4", "0,1,2,1", ",0", "all", "9" * 50, "[0,1]")),
        ("2,1", ["2", "1"]),
        ("0,1,", ["0", "1"]),
        ("0,1\r", ["0", "1"]),
        ("0-3", ["0"]),
        ("0,2,-1,1", ["0", "2"]),
        ("1,5,0", ["1"]),
        ("1gpu2,2ampere", ["1", "2"]),
        ("2, +3, -0", ["2", "3", "0"]),
        (f"1,{nvidia_uuid(2)}", ["1"]),
        (f"{nvidia_uuid(3)},GPU-a1", [nvidia_uuid(3), "GPU-a1"]),
        ("GPU-a1,2", ["GPU-a1"]),
        ("GPU-a1, GPU-a2", ["GPU-a1"]),
        ("GPU-a1,GPU-ff,GPU-a2", ["GPU-a1"]),
        ("GPU-a", "broken"),
        ("GPU-a1,GPU-a1c0", "broken"),
        (MIG, [MIG]),
        (OLD_MIG, [OLD_MIG]),
    ],
)
def test_cuda_visible_devices(mask, expected):
    assert visible(machine(nvidia(4), CUDA, CUDA_VISIBLE_DEVICES=mask)) == expected


def test_a_mask_that_selects_nothing_warns_and_one_that_hides_does_not():
    assert choice(machine(nvidia(2), CUDA, CUDA_VISIBLE_DEVICES="")) == ("cpu", [])
    assert choice(machine(nvidia(2), CUDA_VISIBLE_DEVICES="-1")) == ("cpu", [])
    name, [warning] = choice(machine(nvidia(2), CUDA, CUDA_VISIBLE_DEVICES="2"))
    assert name == "cpu"
    assert "CUDA_VISIBLE_DEVICES='2' selects none of the 2" in warning


def test_a_rank_that_is_shown_one_gpu_takes_it():
    placement = cuda(nvidia(4), CUDA_VISIBLE_DEVICES=3).place(local_rank(3, 4))
    assert (placement.device, placement.physical, placement.unique_id) == ("cuda:0", "3", nvidia_uuid(3))


@pytest.mark.parametrize("rank", [0, 3])
def test_every_rank_refuses_more_ranks_than_gpus(rank):
    with pytest.raises(PlacementError, match=r"4 ranks.*2 are visible.*CUDA_VISIBLE_DEVICES='0,1'"):
        cuda(nvidia(4), CUDA_VISIBLE_DEVICES="0,1").place(local_rank(rank, 4))


@pytest.mark.parametrize("parts", [[nvidia(4, granted=[2])], [nvidia(3), denied("/dev/nvidia0", "/dev/nvidia1")]])
def test_a_container_or_cgroup_renumbers_what_it_grants(parts):
    device = cuda(*parts, CUDA_VISIBLE_DEVICES=0)
    assert (device.probe().count, device.place(Ranks()).unique_id) == (1, nvidia_uuid(2))


@pytest.mark.parametrize(("minors", "expected"), [([0], ["0"]), ([5], ["0"]), ([2, 10], ["0", "1"])])
def test_device_nodes_alone_are_enough(minors, expected):
    host = machine(sandbox(*minors), CUDA)
    assert (choice(host), visible(host)) == (("cuda", []), expected)


def test_a_uuid_that_files_do_not_list_is_taken_on_trust():
    assert visible(machine(sandbox(0), CUDA, CUDA_VISIBLE_DEVICES=nvidia_uuid(0))) == [nvidia_uuid(0)]


def test_without_uuids_the_rendezvous_can_still_tell_who_shares_a_gpu():
    def gpu(rank, minors, **env):
        return cuda(sandbox(*minors), **env).place(local_rank(rank, 2)).unique_id

    assert gpu(0, [3]) == gpu(1, [3]) == "/dev/nvidia3"
    assert gpu(0, [3]) != gpu(1, [4])
    assert gpu(0, [0, 1]) != gpu(1, [0, 1])
    assert gpu(0, [0, 1], CUDA_VISIBLE_DEVICES=1) == gpu(1, [0, 1]) is not None


def test_among_different_models_an_index_names_a_uuid_only_in_bus_order():
    mixed = nvidia(2, models=["T4", "A100"])
    assert cuda(mixed).place(Ranks()).unique_id is None
    assert cuda(mixed, CUDA_DEVICE_ORDER="PCI_BUS_ID").place(Ranks()).unique_id == nvidia_uuid(0)


def test_under_mig_files_give_no_count():
    instance = files("/proc/driver/nvidia/capabilities/gpu0/mig/gi1/access")
    assert cuda(nvidia(1), instance).probe().count is None
    assert cuda(nvidia(1), instance, CUDA_VISIBLE_DEVICES=MIG).place(local_rank(1, 2)).unique_id == MIG


def test_wsl2_gives_no_count():
    device = get_device(host=machine(WSL, CUDA))
    assert (device.name, device.probe().count, device.distributed_backend) == ("cuda", None, "nccl")
    assert device.place(local_rank(1, 2)).device == "cuda:1"
    assert visible(machine(WSL, CUDA, CUDA_VISIBLE_DEVICES="1")) == ["1"]


def test_wsl2_without_nvidias_library_has_another_vendors_gpu():
    assert choice(machine(files("/dev/dxg"), CUDA)) == ("cpu", [])


@pytest.mark.parametrize(
    "part",
    [files("/etc/nv_tegra_release"), files("/C:/Windows/System32/nvcuda.dll") | {"platform": "win32"}],
    ids=["Jetson", "Windows"],
)
def test_builds_without_nccl(part):
    device = get_device(host=machine(part, CUDA))
    assert (device.name, device.distributed_backend) == ("cuda", "gloo")


def test_nodes_that_cuda_creates_on_first_use():
    assert visible(machine(nvidia(2, granted=[]), files("/usr/bin/nvidia-modprobe"), CUDA)) == ["0", "1"]


@pytest.mark.parametrize(
    ("parts", "status", "advice"),
    [
        ([pci("0000:01:00.0", "0x10de", "0x2204"), CUDA], "no_driver", "Install the NVIDIA driver"),
        ([nvidia(2, granted=[]), CUDA], "no_driver", "--gpus all"),
        ([nvidia(1), denied("/dev/nvidia0"), CUDA], "no_driver", "may not open /dev/nvidia0"),
        ([nvidia(1), denied("/dev/nvidiactl"), CUDA], "no_driver", "may not open /dev/nvidiactl"),
        ([nvidia(1)], "no_software", "torch 2.9.0+cpu is not built for CUDA"),
        ([WSL], "no_software", "Install torch's CUDA build"),
        ([sandbox(0), {"packages": {}}], "no_software", "torch is not installed"),
    ],
)
def test_an_unusable_gpu_warns_one_process_and_stops_a_job(parts, status, advice):
    name, [warning] = choice(machine(*parts))
    assert (name, visible(machine(*parts))) == ("cpu", status)
    assert advice in warning
    with pytest.raises(DeviceUnavailableError, match="ACCELERATORS_DEVICE=cpu"):
        get_device(host=machine(*parts, RANK=0, WORLD_SIZE=2))


def test_a_container_that_asked_for_no_gpu():
    assert choice(machine(nvidia(2, granted=[]), CUDA, NVIDIA_VISIBLE_DEVICES="void")) == ("cpu", [])


def test_nvidias_other_functions_are_no_gpus():
    audio, switch = (
        pci("0000:01:00.1", "0x10de", "0x1aef", "0x040300"),
        pci("0000:05:00.0", "0x10de", "0x1af1", "0x068000"),
    )
    assert visible(machine(audio, switch, CUDA)) == "no_hardware"

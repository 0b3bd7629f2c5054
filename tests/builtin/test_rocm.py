import pytest

from accelerators import PlacementError, get_device
from support.gpus import CUDA, ROCM, amd, choice, denied, files, local_rank, machine, nvidia, pci, visible

pytestmark = pytest.mark.quick

ROCR, HIP, CUDA_MASK = "ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES"


def test_rocm_is_cuda_to_torch():
    device = get_device(host=machine(amd(12), ROCM))
    probe = device.probe()
    assert (device.name, device.distributed_backend) == ("cuda", "nccl")
    assert (probe.count, probe.model, probe.stack) == (12, "gfx942", "rocm")
    assert device.place(local_rank(10, 12)).unique_id == "/dev/dri/renderD138"


@pytest.mark.parametrize(
    ("env", "expected"),
    [
        ({ROCR: ""}, "hidden"),
        ({ROCR: "3, 1"}, ["3", "1"]),
        ({ROCR: "0,1,0,2"}, ["0", "1"]),
        ({ROCR: "0,7,1"}, ["0"]),
        ({ROCR: "GPU-AB02,0"}, ["GPU-AB02", "0"]),
        ({ROCR: "GPU-ab"}, "broken"),
        ({HIP: ""}, "hidden"),
        ({HIP: "-1"}, "hidden"),
        ({HIP: "0,1,0,2"}, ["0", "1", "2"]),
        ({HIP: "0, 1"}, ["0"]),
        ({HIP: "+1"}, "broken"),
        ({CUDA_MASK: ""}, "hidden"),
        ({CUDA_MASK: "1,1,2"}, ["1", "2"]),
        ({HIP: "3", CUDA_MASK: "0,1"}, ["3"]),
        ({ROCR: "2,3", HIP: "1"}, ["3"]),
        ({ROCR: "2,3", CUDA_MASK: "0,1"}, ["2", "3"]),
        ({ROCR: "1", HIP: "1"}, "broken"),
        ({ROCR: "1", HIP: "0,1"}, "broken"),
    ],
    ids=str,
)
def test_masks(env, expected):
    assert visible(machine(amd(4), ROCM, **env)) == expected


def test_two_masks_with_the_same_numbers_are_explained():
    _, [warning] = choice(machine(amd(4), ROCM, **{ROCR: "2,3", CUDA_MASK: "2,3"}))
    assert f"counts from 0 among the 2 that {ROCR}='2,3' leaves" in warning


def test_too_many_ranks_name_the_mask_in_force():
    with pytest.raises(PlacementError, match="ROCR_VISIBLE_DEVICES='0,1'"):
        get_device(host=machine(amd(4), ROCM, **{ROCR: "0,1"})).place(local_rank(0, 3))


def test_a_container_counts_its_render_nodes():
    assert visible(machine(amd(8, granted=[3, 5]), ROCM)) == ["0", "1"]


@pytest.mark.parametrize(
    ("parts", "status", "advice"),
    [
        ([pci("0000:20:00.0", "0x1002", "0x740f", "0x038000")], "no_driver", "/dev/kfd is missing"),
        ([amd(1, granted=[]), ROCM], "no_driver", "--device /dev/dri"),
        ([amd(1), denied("/dev/kfd"), ROCM], "no_driver", "join the group that owns /dev/kfd"),
        ([amd(1), denied("/dev/dri/renderD128"), ROCM], "no_driver", "may not open /dev/dri/renderD128"),
        ([amd(1), CUDA], "no_software", "Install torch's ROCm build"),
        ([amd(1, target=110000, device="0x744c", kind="0x030000")], "no_software", "ROCm"),
        ([nvidia(1), ROCM], "no_software", "Install torch's CUDA build"),
    ],
)
def test_an_unusable_gpu_warns(parts, status, advice):
    name, [warning] = choice(machine(*parts))
    assert (name, visible(machine(*parts))) == ("cpu", status)
    assert advice in warning


@pytest.mark.parametrize("target", [90012, 100306, 110003, 110500])
def test_integrated_graphics_do_not_warn_but_serve_a_rocm_build(target):
    graphics = amd(1, target=target, device="0x15bf", kind="0x030000")
    assert choice(machine(graphics)) == choice(machine(graphics, CUDA)) == ("cpu", [])
    assert choice(machine(graphics, ROCM)) == ("cuda", [])


@pytest.mark.parametrize(("build", "stack", "count"), [(CUDA, "cuda", 1), (ROCM, "rocm", 2)])
def test_with_both_vendors_the_build_decides(build, stack, count):
    probe = get_device(host=machine(nvidia(1), amd(2), build)).probe()
    assert (probe.stack, probe.count) == (stack, count)


def test_wsl2_gives_no_count():
    probe = get_device(host=machine(files("/dev/dxg"), ROCM)).probe()
    assert (probe.stack, probe.count) == ("rocm", None)

"""Containers and systems in which a GPU is easy to miss, so that the CPU would be chosen without a word."""

import pytest

from support.gpus import CUDA, ROCM, XPU, choice, device_on, files, machine, nvidia, pci, visible

pytestmark = pytest.mark.quick

NODES = files(*(f"/dev/nvidia{minor}" for minor in range(4)))


@pytest.mark.parametrize(
    ("build", "part", "name"),
    [
        (CUDA, files("/dev/dxg", "/usr/lib/wsl/drivers/nv_dispi.inf_amd64_01ab/libcuda.so.1.1"), "cuda"),
        (CUDA, files("/dev/dxg", "/usr/lib64/libcuda.so.1"), "cuda"),
        (CUDA, files("/dev/dxg", "/.singularity.d/libs/libcuda.so.1"), "cuda"),
        (CUDA, files("/dev/nvgpu/igpu0/ctrl"), "cuda"),
        (ROCM, {"platform": "win32"}, "cuda"),
        (XPU, files("/dev/dri/renderD128"), "xpu"),
    ],
    ids=["CDI on WSL2", "Red Hat on WSL2", "Apptainer on WSL2", "JetPack 6", "ROCm on Windows", "Intel without /sys"],
)
def test_the_gpu_is_found(build, part, name):
    assert choice(machine(build, part)) == (name, [])


def test_rocm_on_windows_has_gloo_and_no_count():
    device = device_on(machine(ROCM, {"platform": "win32"}), "cuda")
    assert (device.distributed_backend, device.probe().count, device.probe().stack) == ("gloo", None, "rocm")


def test_another_vendors_render_node_is_no_intel_gpu():
    assert choice(machine(XPU, files("/dev/dri/renderD128"), pci("0000:01:00.0", "0x1af4", "0x1050"))) == ("cpu", [])


@pytest.mark.parametrize(
    ("build", "node", "env", "advice"),
    [
        (CUDA, "/dev/dxg", {"NVIDIA_VISIBLE_DEVICES": "all"}, "libcuda is missing"),
        (CUDA, "/dev/nvidiactl", {}, "--gpus all"),
        (ROCM, "/dev/kfd", {}, "the host's /sys"),
    ],
)
def test_half_a_gpu_gives_a_warning(build, node, env, advice):
    name, [warning] = choice(machine(build, files(node), **env))
    assert name == "cpu"
    assert advice in warning


@pytest.mark.parametrize(
    ("part", "env"),
    [({}, {"NVIDIA_VISIBLE_DEVICES": "0,1"}), (files(text={"/proc/mounts": "x /proc/driver/nvidia tmpfs rw\n"}), {})],
)
def test_a_privileged_container_has_every_gpu_although_the_driver_lists_two(part, env):
    assert visible(machine(CUDA, nvidia(2), NODES, part, **env)) == ["0", "1", "2", "3"]
    assert visible(machine(CUDA, nvidia(2), NODES, part, **env, CUDA_VISIBLE_DEVICES="2,3")) == ["2", "3"]


def test_on_a_host_the_same_extra_nodes_have_outlived_their_gpus():
    assert visible(machine(CUDA, nvidia(2), NODES)) == ["0", "1"]

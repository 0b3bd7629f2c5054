import pytest

from accelerators import Ranks, get_device
from support.gpus import (
    ARC_A770,
    ARC_B580,
    CUDA,
    IRIS_XE,
    MAX_1550,
    XPU,
    choice,
    denied,
    files,
    intel,
    local_rank,
    machine,
    nvidia,
    pci,
    visible,
)

pytestmark = pytest.mark.quick

MASK, SELECTOR = "ZE_AFFINITY_MASK", "ONEAPI_DEVICE_SELECTOR"
WHOLE_CARDS = {"ZE_FLAT_DEVICE_HIERARCHY": "COMPOSITE"}
ALL_TILES = ["0", "1", "2", "3"]


def test_each_tile_is_a_device():
    device = get_device(host=machine(intel(MAX_1550, MAX_1550), XPU))
    assert (device.name, device.distributed_backend, device.probe().count) == ("xpu", "xccl", 4)
    assert len({device.place(local_rank(rank, 4)).unique_id for rank in range(4)}) == 4


@pytest.mark.parametrize(
    ("env", "expected"),
    [
        ({MASK: ""}, ALL_TILES),
        ({MASK: "default"}, ALL_TILES),
        ({MASK: "3,1"}, ["1", "3"]),
        ({MASK: "1,1"}, ["1"]),
        ({MASK: "9,2"}, ["2"]),
        ({MASK: "-1"}, "hidden"),
        ({MASK: "9"}, "broken"),
        ({MASK: "gpu"}, "broken"),
        ({MASK: "0.1"}, "broken"),
        (WHOLE_CARDS, ["0", "1"]),
        (WHOLE_CARDS | {MASK: "1.1"}, ["1.1"]),
        (WHOLE_CARDS | {MASK: "0.0,0.1,1.0"}, ["0", "1.0"]),
        (WHOLE_CARDS | {MASK: "0.2"}, "broken"),
        ({SELECTOR: "level_zero:gpu"}, ALL_TILES),
        ({SELECTOR: "level_zero:1", MASK: "2,3"}, ["3"]),
        ({SELECTOR: "opencl:gpu;level_zero:0,1,2"}, ["0", "1", "2"]),
        ({SELECTOR: "level_zero:3;opencl:0;LEVEL_ZERO:1"}, ["1", "3"]),
        ({SELECTOR: "level_zero:1;*:gpu"}, ALL_TILES),
        ({SELECTOR: "level_zero:7"}, "broken"),
    ],
    ids=str,
)
def test_masks(env, expected):
    assert visible(machine(intel(MAX_1550, MAX_1550), XPU, **env), "xpu") == expected


@pytest.mark.parametrize(
    "graphics",
    [intel(IRIS_XE), intel(IRIS_XE, granted=[]), pci("0000:00:02.0", "0x8086", "0x0be1")],
    ids=["usable", "in a container", "an Atom whose id resembles a Max"],
)
def test_integrated_graphics_do_not_warn(graphics):
    assert choice(machine(graphics)) == choice(machine(graphics, CUDA)) == ("cpu", [])
    assert choice(machine(graphics, nvidia(1), CUDA)) == ("cuda", [])


def test_integrated_graphics_serve_only_without_a_discrete_gpu():
    assert get_device(host=machine(intel(IRIS_XE), XPU)).probe().model == "integrated graphics"
    probe = get_device(host=machine(intel(IRIS_XE, ARC_B580), XPU)).probe()
    assert (probe.count, probe.model) == (1, "Arc B-series")


def test_a_container_counts_its_render_nodes():
    device = get_device(host=machine(intel(ARC_B580, ARC_B580, granted=[1]), XPU))
    assert (device.probe().count, device.place(Ranks()).unique_id) == (1, "0000:41:00.0")


def test_intels_other_parts_are_no_gpus():
    assert visible(machine(pci("0000:00:1f.6", "0x8086", "0x15bc", "0x020000"), XPU), "xpu") == "no_hardware"


@pytest.mark.parametrize(
    ("parts", "advice"),
    [
        ([intel(ARC_A770)], "Install torch's XPU build"),
        ([intel(MAX_1550, granted=[]), XPU], "--device /dev/dri"),
        ([intel(ARC_A770), denied("/dev/dri/renderD140"), XPU], "join the group that owns /dev/dri/renderD140"),
    ],
)
def test_an_unusable_gpu_warns(parts, advice):
    name, [warning] = choice(machine(*parts))
    assert name == "cpu"
    assert advice in warning


@pytest.mark.parametrize(("gpu", "float64"), [(ARC_A770, "float32"), (ARC_B580, None), (MAX_1550, None)])
def test_only_arc_a_lacks_float64(gpu, float64):
    assert get_device(host=machine(intel(gpu), XPU)).dtypes.replaced.get("float64") == float64


def test_wsl2_and_windows_give_no_count():
    wsl, windows = (get_device(host=machine(part, XPU)) for part in (files("/dev/dxg"), {"platform": "win32"}))
    assert (wsl.name, wsl.probe().count, wsl.distributed_backend) == ("xpu", None, "xccl")
    assert (windows.name, windows.probe().count, windows.distributed_backend) == ("xpu", None, "gloo")
    assert not windows.dtypes.reducible

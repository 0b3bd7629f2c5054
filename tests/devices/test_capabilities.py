"""What each device says that it can do, which groups it refuses, and that asking costs no file access."""

import warnings
from datetime import timedelta
from unittest import mock

import pytest

from accelerators import Ranks, UnsupportedError
from support import gpus, hpu, neuron, tpu

pytestmark = pytest.mark.quick

ALL = {"shard", "mesh", "split"}
MAC = {"platform": "darwin", "machine": "arm64"}
GAUDI_1_21 = {"habana-torch-plugin": "1.21.0.555", "torch": "2.6.0+hpu_1.21.0-555"}


def builtin(name, *parts):
    return gpus.device_on(gpus.machine(*parts), name)


DEVICES = {
    "cpu": (lambda: builtin("cpu"), ALL),
    "cpu-torch-2.7": (lambda: builtin("cpu", {"packages": {"torch": "2.7.1"}}), {"mesh", "split"}),
    "cuda": (lambda: builtin("cuda", gpus.nvidia(2), gpus.CUDA), ALL),
    "rocm": (lambda: builtin("cuda", gpus.amd(2), gpus.ROCM), ALL),
    "jetson": (lambda: builtin("cuda", gpus.files("/etc/nv_tegra_release"), gpus.CUDA), {"split"}),
    "xpu": (lambda: builtin("xpu", gpus.intel(gpus.MAX_1550), gpus.XPU), ALL),
    "xpu-windows": (lambda: builtin("xpu", gpus.XPU, {"platform": "win32"}), {"split"}),
    "mps": (lambda: builtin("mps", MAC), {"split"}),
    "neuron-xla": (lambda: neuron.neuron("Trainium2", NEURON_CC_FLAGS="--native-int64=enabled"), {"shard", "split"}),
    "neuron-native": (lambda: neuron.neuron("Trainium2", packages=neuron.NATIVE), ALL),
    "tpu-xla": (tpu.tpu, {"shard", "split"}),
    "tpu-native": (lambda: tpu.tpu("v6e", packages=tpu.NATIVE), ALL),
    "gaudi-eager": (hpu.hpu, ALL),
    "gaudi-lazy": (lambda: hpu.hpu(PT_HPU_LAZY_MODE=1), {"split"}),
    "gaudi-1.20": (lambda: hpu.hpu(packages=hpu.LAZY), {"split"}),
    "gaudi-1.21": (lambda: hpu.hpu(packages=GAUDI_1_21), {"split"}),
    "gaudi1": (lambda: hpu.hpu("GAUDI", packages=GAUDI_1_21), {"split"}),
}


@pytest.mark.parametrize("name", DEVICES)
def test_capabilities_follow_the_stack_and_every_missing_one_has_a_remedy(name):
    make, capabilities = DEVICES[name]
    device = make()
    assert device.is_available()
    assert device.capabilities == capabilities | {"profile"}
    if device.device_type != "xla":
        assert {each for each in ALL if device.remedy_for(each)} == ALL - capabilities


@pytest.mark.parametrize(
    ("name", "mode", "upgrade"), [("gaudi-lazy", True, False), ("gaudi-1.20", True, True), ("gaudi-1.21", False, True)]
)
def test_gaudi_names_just_the_steps_that_would_let_it_shard(name, mode, upgrade):
    remedy = DEVICES[name][0]().remedy_for("shard")
    assert ("PT_HPU_LAZY_MODE=0" in remedy, "1.23" in remedy) == (mode, upgrade)


@pytest.mark.parametrize("name", DEVICES)
def test_properties_on_hot_paths_read_no_file_after_their_first_use(name, monkeypatch):
    device = DEVICES[name][0]()
    properties = ("dtypes", "dry_run", "static_shapes", "capabilities", "distributed_backend", "device_type")
    first = [getattr(device, each) for each in properties]
    for method in ("read", "list", "resolve", "exists", "accessible", "package_version"):
        monkeypatch.setattr(device.host, method, mock.Mock(side_effect=SystemExit(f"host.{method}() was called")))
    monkeypatch.setattr(device, "probe", mock.Mock(side_effect=SystemExit("probe() was called")))
    assert [getattr(device, each) for each in properties] == first


def runs(world_size, size):
    return [list(range(start, start + size)) for start in range(0, world_size, size)]


@pytest.mark.parametrize("name", DEVICES)
def test_every_device_takes_both_axes_of_a_square(name):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        for groups in (runs(4, 2), [[0, 2], [1, 3]], runs(4, 4), runs(4, 1)):
            assert DEVICES[name][0]().check_groups(groups, Ranks(0, 4, 0, 4)) is None


@pytest.mark.parametrize(
    ("name", "words"),
    [("neuron-xla", "1 and 3"), ("tpu-xla", "1 and 3"), ("tpu-native", "1 and 3"), ("neuron-native", "divides 4")],
)
def test_groups_that_the_stack_cannot_form_are_refused(name, words):
    with pytest.raises(UnsupportedError, match=words):
        DEVICES[name][0]().check_groups([[0], [1, 2, 3]], Ranks(0, 4, 0, 4))


@pytest.mark.parametrize(
    ("chip", "core_size", "world_size", "size", "words"),
    [
        ("Trainium1", 1, 32, 8, None),
        ("Trainium1", 1, 96, 3, "these have 3 ranks"),
        ("Trainium2", 2, 64, 4, None),
        ("Trainium2", 2, 64, 16, None),
        ("Trainium2", 2, 64, 8, "groups of 4 or 16"),
        ("Trainium2", 2, 64, 32, "groups of 4 or 16"),
        ("Trainium2", 1, 128, 8, None),
        ("Trainium2", 1, 128, 16, "groups of 8 or 32"),
        ("Trainium2", 2, 12, 6, "these have 6 ranks"),
    ],
)
def test_neuron_warns_of_groups_that_aws_does_not_list(chip, core_size, world_size, size, words, recwarn):
    device = neuron.neuron(chip, NEURON_LOGICAL_NC_CONFIG=core_size)
    ranks = neuron.job(0, world_size, min(world_size, device.probe().count))
    device.check_groups(runs(world_size, size), ranks)
    device.check_groups(list(zip(*runs(world_size, size), strict=True)), ranks)
    assert [words in str(each.message) for each in recwarn] == ([True] if words else [])


@pytest.mark.parametrize(("name", "bound"), [("cuda", True), ("xpu", False)])
def test_only_nccl_is_bound_to_its_device_since_a_mesh_would_split_a_bound_xccl_group(name, bound, monkeypatch):
    import torch.distributed as dist

    device = DEVICES[name][0]()
    monkeypatch.setattr(type(device), "torch_device", f"{name}:0")
    monkeypatch.setattr(dist, f"is_{device.distributed_backend}_available", lambda: True, raising=False)
    monkeypatch.setattr(dist, "init_process_group", start := mock.Mock())
    device.start_backend(dist.HashStore(), Ranks(), timedelta(seconds=1))
    assert ("device_id" in start.call_args.kwargs) == bound

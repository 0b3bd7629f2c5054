"""What files and variables say about a TPU."""

import pytest

from accelerators import Ranks, Status
from support.tpu import NATIVE, PCI, XLA, snapshot, tpu, tpu_on

pytestmark = pytest.mark.quick


def assert_unusable(device, status, *words):
    probe = device.probe()
    assert (probe.status, probe.count) == (status, 0)
    for word in words:
        assert word in f"{probe.reason} {probe.remedy}"


@pytest.mark.parametrize(
    ("generation", "chips"), [("v2", 4), ("v3", 4), ("v4", 4), ("v5e", 1), ("v5p", 4), ("v6e", 8), ("7x", 8)]
)
def test_generation_and_count_come_from_files(generation, chips):
    probe = tpu(generation, chips).probe()
    assert (probe.status, probe.model, probe.count) == (Status.available, f"TPU {generation}", chips)


@pytest.mark.parametrize(
    ("packages", "expected"),
    [
        (XLA, ("xla", "xla", "xla")),
        (NATIVE, ("native", "tpu", "tpu_dist")),
        (NATIVE | XLA, ("xla", "xla", "xla")),
        (XLA | NATIVE, ("native", "tpu", "tpu_dist")),
    ],
)
def test_the_stack_is_the_one_that_the_installed_torch_can_load(packages, expected):
    device = tpu("v6e", packages=packages)
    assert device.is_available()
    assert (device.probe().stack, device.device_type, device.distributed_backend) == expected


@pytest.mark.parametrize(
    ("vendor", "device", "node"),
    [("0x1d0f", "0x7164", "/dev/neuron0"), ("0x1da3", "0x1020", "/dev/accel0"), ("0x10de", "0x005e", "/dev/vfio/0")],
)
def test_other_hardware_beside_torch_xla_is_no_tpu(vendor, device, node):
    machine = snapshot(chips=0, PJRT_DEVICE="TPU")
    machine["files"] |= {f"{PCI}/0000:10:00.0/vendor": vendor, f"{PCI}/0000:10:00.0/device": device, node: ""}
    assert_unusable(tpu_on(machine), Status.no_hardware)


@pytest.mark.parametrize("generation", ["v4", "v6e"])
def test_only_chips_with_a_node_count(generation):
    assert tpu(generation, granted=[1, 3]).probe().count == 2
    assert_unusable(tpu(generation, granted=[]), Status.no_driver, "--privileged")


def test_another_vendors_accel_node_is_no_chip():
    machine = snapshot(granted=[0])
    machine["links"]["/sys/class/accel/accel0/device"] = f"{PCI}/0000:00:03.0"
    assert_unusable(tpu_on(machine), Status.no_driver)


def test_a_sandbox_without_the_accel_class_has_its_chips():
    assert tpu_on(snapshot() | {"links": {}}).probe().count == 4


def test_a_node_that_the_user_may_not_open_matters_only_if_visible():
    assert_unusable(tpu("v4", denied=["/dev/accel2"]), Status.no_driver, "/dev/accel2")
    assert tpu("v4", denied=["/dev/accel2"], TPU_VISIBLE_CHIPS="0").is_available()


def test_a_sandboxs_placeholders_are_no_chips():
    nodes = [f"/dev/vfio/{index}" for index in range(4)]
    sandbox = tpu("v5e", denied=nodes[:3])
    assert (sandbox.probe().count, sandbox.place(Ranks()).unique_id) == (1, "0000:00:07.0")
    assert_unusable(tpu("v5e", denied=nodes), Status.no_driver, "may not open /dev/vfio/0")


def test_torch_tpu_drops_v4_and_gains_v8_with_its_release_0_3():
    later = NATIVE | {"torch-tpu": "0.3.0"}
    assert_unusable(tpu("v4", packages=later), Status.no_software, "no longer supports TPU v4", "torch-xla[tpu]")
    assert "torch-tpu" not in tpu("v4", packages={}).probe().remedy
    assert_unusable(tpu("v8t", packages=NATIVE | {"torch-tpu": "0.2.1"}), Status.no_software, "0.3 or later")
    assert tpu("v8t", packages=later).is_available()


@pytest.mark.parametrize(
    ("generation", "packages", "words"),
    [
        ("v5e", {"torch": "2.9.0"}, ["torch-xla[tpu]", "torch-tpu"]),
        ("v4", XLA | {"torch": "2.8.0"}, ["2.8.0", "torch==2.9.*"]),
        ("v4", {"torch": "2.9.0", "torch-xla": "2.9.0"}, ["libtpu", "torch-xla[tpu]==2.9.0"]),
        ("7x", XLA | {"torch": "2.8.0", "torch-xla": "2.8.1"}, ["2.9 or later"]),
        ("v8t", XLA, ["does not support", "torch-tpu"]),
        ("v8t", NATIVE, ["0.2.0", "--upgrade torch-tpu"]),
        ("v3", NATIVE, ["does not support", "torch-xla[tpu]"]),
        ("v4", NATIVE, ["/dev/vfio", "torch-xla[tpu]"]),
        ("v6e", NATIVE | {"torch": "2.10.0"}, ["torch>=2.11,<2.16"]),
        ("v6e", NATIVE | {"torch": "2.16.0"}, ["torch>=2.11,<2.16"]),
    ],
)
def test_software_that_cannot_drive_the_chip_is_explained(generation, packages, words):
    assert_unusable(tpu(generation, packages=packages), Status.no_software, *words)


def test_libtpu_may_be_a_nightly_or_a_path():
    packages = {"torch": "2.6.0", "torch-xla": "2.6.0"}
    assert tpu(packages=packages | {"libtpu-nightly": "0.1.dev1"}).is_available()
    assert tpu(packages=packages, TPU_LIBRARY_PATH="/lib/libtpu.so").is_available()


@pytest.mark.parametrize("variable", ["TPU_VISIBLE_CHIPS", "TPU_VISIBLE_DEVICES"])
@pytest.mark.parametrize("packages", [XLA, NATIVE])
def test_either_mask_works_on_either_stack(variable, packages):
    assert tpu("v5p", packages=packages, **{variable: " 2, 3,\r\n"}).probe().count == 2
    assert_unusable(tpu("v5p", packages=packages, **{variable: ""}), Status.hidden, variable)


@pytest.mark.parametrize("mask", ["4", "0,0", "-1", "all", "0-99999999999", "0;1", "9" * 5000])
def test_a_bad_mask_is_quoted_with_what_would_work(mask):
    assert_unusable(tpu(TPU_VISIBLE_CHIPS=mask), Status.broken, f"TPU_VISIBLE_CHIPS='{mask[:20]}", "0,1,2,3")


def test_skipping_the_metadata_server_needs_a_type_on_torch_xla_alone():
    assert_unusable(tpu(TPU_SKIP_MDS_QUERY="0"), Status.broken, "TPU_ACCELERATOR_TYPE", "not set")
    assert_unusable(tpu(TPU_SKIP_MDS_QUERY="1", TPU_ACCELERATOR_TYPE="v4"), Status.broken, "'v4'")
    assert tpu("7x", TPU_SKIP_MDS_QUERY="1", TPU_ACCELERATOR_TYPE="tpu7x-8").is_available()
    assert tpu("v6e", packages=NATIVE, TPU_SKIP_MDS_QUERY="1").is_available()

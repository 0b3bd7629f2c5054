import pytest

from accelerators import FallbackWarning, Host, Precompiles, get_device, list_devices
from support.neuron import NATIVE, ROOT, VISIBLE, XLA, machine, neuron

pytestmark = pytest.mark.quick

LNC = "NEURON_LOGICAL_NC_CONFIG"
EKS_FILE = "/opt/aws/neuron/logical_nc_config"


def without(packages, name):
    return {key: value for key, value in packages.items() if key != name}


@pytest.mark.parametrize(
    ("chip", "chips", "options", "count"),
    [
        ("Trainium1", 1, {}, 2),
        ("Trainium1", 16, {}, 32),
        ("Inferentia2", 12, {}, 24),
        ("Trainium2", 16, {}, 64),
        ("Trainium3", 1, {}, 4),
        ("Trainium9", 2, {}, 8),
        ("Inferentia2", 6, {"granted": [3]}, 2),
        ("Trainium2", 2, {"sysfs": False}, 8),
        ("Trainium2", 16, {LNC: 1}, 128),
        ("Trainium2", 16, {"NEURON_RT_VIRTUAL_CORE_SIZE": " 1 "}, 128),
        ("Trainium2", 16, {"files": {EKS_FILE: f"\ufeff{LNC}=1\r\n"}}, 128),
        ("Trainium2", 16, {"files": {EKS_FILE: f"# {LNC}=1\n"}}, 64),
        ("Trainium2", 16, {"files": {EKS_FILE: f"{LNC}=1\n"}, LNC: 2}, 64),
        ("Trainium2", 16, {"files": {EKS_FILE: f"{LNC}=1\n"}, LNC: 2, "initial_env": {}}, 128),
        ("Trainium2", 16, {LNC: 1, "NEURON_CC_FLAGS": "-O1 --logical-nc-config 1"}, 128),
        ("Trainium1", 16, {VISIBLE: "8-15"}, 8),
        ("Trainium1", 16, {VISIBLE: " 0 - 1, 9,\r\n"}, 3),
        ("Trainium1", 16, {VISIBLE: ""}, 32),
        ("Trainium1", 16, {"NEURON_RT_NUM_CORES": 1}, 32),
        ("Trainium1", 16, {VISIBLE: "0,1", "granted": [1]}, 2),
        ("Trainium1", 16, {VISIBLE: "2,3", "granted": [1]}, 2),
    ],
)
def test_counts_the_logical_cores_that_ranks_can_take(chip, chips, options, count):
    probe = neuron(chip, chips, **options).probe()
    assert (probe.status, probe.model, probe.count) == ("available", chip, count)


@pytest.mark.parametrize(
    ("packages", "stack", "backend"),
    [
        (XLA, "xla", "xla"),
        (XLA | {"torch": "2.5.1", "torch-xla": "2.5.1", "torch-neuronx": "2.5.1.2.6.0"}, "xla", "xla"),
        (NATIVE, "native", "neuron"),
        ({"torch": "2.10.0", "torch-neuronx": "2.10.0.1.0", "torch-xla": "2.9.0"}, "native", "neuron"),
    ],
)
def test_the_version_tells_the_stacks_apart(packages, stack, backend):
    device = get_device(host=machine("Trainium2", packages=packages))
    assert (device.name, device.probe().stack) == ("neuron", stack)
    assert device.device_type == device.distributed_backend == backend
    assert device.static_shapes
    assert isinstance(device, Precompiles) == (stack == "xla")


@pytest.mark.parametrize(
    ("options", "status", "reason", "remedy"),
    [
        ({"granted": []}, "no_driver", "no /dev/neuron", "--device"),
        ({"granted": [], "sysfs": False}, "no_driver", "driver is not loaded", "aws-neuronx-dkms"),
        ({"denied": ["/dev/neuron1"]}, "no_driver", "/dev/neuron1", "chmod"),
        ({"chip": "Trainium9", "sysfs": False}, "no_driver", "which chip", "/sys"),
        ({"chip": "Inferentia"}, "no_software", "Inf1", "Inf2"),
        ({"chip": "Inferentia", "granted": [], "sysfs": False}, "no_software", "Inf1", "Inf2"),
        ({"packages": {"torch": "2.9.0", "torch-xla": "2.9.0"}}, "no_software", "torch-neuronx is not", "==2.9.*"),
        ({"chip": "Trainium2", "packages": {}}, "no_software", "torch-neuronx is not", "==2.14.*"),
        ({"packages": XLA | {"torch-neuronx": "1.0"}}, "no_software", "placeholder", "uninstall -y torch-neuronx"),
        ({"packages": XLA | {"libneuronxla": "1.0"}}, "no_software", "placeholder", "uninstall -y libneuronxla"),
        ({"packages": without(XLA, "libneuronxla")}, "no_software", "libneuronxla is not", "amazonaws.com"),
        ({"packages": without(XLA, "torch-xla")}, "no_software", "torch-xla is not", "amazonaws.com"),
        ({"packages": XLA | {"torch-xla": "2.8.1"}}, "no_software", "torch-xla 2.8.1", "torch-xla==2.9.*"),
        ({"packages": NATIVE | {"torch": "2.13.0"}}, "no_software", "needs torch 2.14", "torch==2.14.*"),
        ({VISIBLE: "all"}, "broken", "'all'", "unset"),
        ({VISIBLE: "3-1"}, "broken", "falling", "rising"),
        ({VISIBLE: "0-2,2"}, "broken", "core 2 more than once", "once"),
        ({VISIBLE: "0-99999999999"}, "broken", "more cores", "unset"),
        ({VISIBLE: "32"}, "broken", "only 32 cores", "0 to 31"),
        ({VISIBLE: "4", "granted": [1]}, "broken", "only 2 cores", "0 to 1"),
        ({LNC: 2}, "broken", "Trainium1 does not offer", "Set it to 1,"),
        ({"chip": "Trainium2", LNC: "four"}, "broken", "'four'", "1 or 2"),
        ({"chip": "Trainium2", LNC: 1, "NEURON_RT_VIRTUAL_CORE_SIZE": 2}, "broken", "CORE_SIZE is 2", "one value"),
        ({"chip": "Trainium2", "NEURON_CC_FLAGS": "--lnc=1"}, "broken", "NEURON_CC_FLAGS is 1", "one value"),
        ({"NEURON_CC_FLAGS": "--cache_dir='/a b"}, "broken", "NEURON_CC_FLAGS", "Quote"),
        ({"NEURON_CC_FLAGS": "--cache_dir -O1"}, "broken", "no value", "--cache_dir=VALUE"),
        ({ROOT: "head"}, "broken", "HOST:PORT", "Unset"),
        ({ROOT: "fd00::1:46820"}, "broken", "HOST:PORT", "[fd00::1]"),
        ({"PJRT_DEVICE": "CPU"}, "broken", "PJRT_DEVICE", "NEURON"),
        ({"packages": NATIVE, "TORCH_NEURONX_INT64_MODE": "wide"}, "broken", "'wide'", "native_strict"),
    ],
)
def test_an_unusable_chip_has_a_reason_and_a_remedy(options, status, reason, remedy):
    device = neuron(**options)
    probe = device.probe()
    assert probe.status == status
    assert reason in probe.reason
    assert remedy in probe.remedy
    assert device.dtypes.narrowed["int64"] == "int32"


def test_other_amazon_devices_and_the_packages_alone_are_no_hardware():
    adapter = "/sys/bus/pci/devices/0000:00:05.0"
    files = {f"{adapter}/vendor": "0x1d0f\n", f"{adapter}/device": "0xec20\n", "/dev/neuron_notes": ""}
    host = Host.from_snapshot({"version": 1, "packages": XLA, "files": files})
    assert {device.name: device.probe().status for device in list_devices(host=host)}["neuron"] == "no_hardware"


def test_falling_back_from_the_placeholder_warns():
    with pytest.warns(FallbackWarning, match="placeholder"):
        assert get_device(host=machine(packages={"torch": "2.9.0", "torch-neuronx": "1.0"})).name == "cpu"


@pytest.mark.parametrize(
    ("options", "int64"),
    [
        ({"NEURON_CC_FLAGS": "--native-int64=enabled"}, "int32"),
        ({"chip": "Trainium2"}, "int32"),
        ({"chip": "Trainium2", "NEURON_CC_FLAGS": "--native-int64=enabled"}, None),
        ({"chip": "Trainium2", "NEURON_CC_FLAGS": "--native-int64 enabled", "XLA_USE_32BIT_LONG": 1}, "int32"),
        ({"packages": NATIVE}, "int32"),
        ({"packages": NATIVE, "TORCH_NEURONX_INT64_MODE": "cpu_bounce"}, "int32"),
        ({"packages": NATIVE, "TORCH_NEURONX_INT64_MODE": " Native_Strict"}, None),
    ],
)
def test_int64_is_narrowed_unless_the_stack_is_told_to_keep_it(options, int64):
    dtypes = neuron(**options).dtypes
    assert (dtypes.narrowed.get("int64"), dtypes.narrowed["float64"]) == (int64, "float32")
    assert not dtypes.reducible & {"int32", "int64"}


@pytest.mark.parametrize(
    ("options", "dry_run"),
    [
        ({"NEURON_EXTRACT_GRAPHS_ONLY": 1}, True),
        ({"NEURON_EXTRACT_GRAPHS_ONLY": 0}, False),
        ({"NEURON_PARALLEL_COMPILE": 1}, False),
        ({"TORCH_NEURONX_COMPILE_ONLY": 1}, False),
        ({"packages": NATIVE, "TORCH_NEURONX_COMPILE_ONLY": "True"}, True),
        ({"packages": NATIVE, "TORCH_NEURONX_COMPILE_ONLY": 0}, False),
        ({"packages": NATIVE, "NEURON_EXTRACT_GRAPHS_ONLY": 1}, False),
    ],
)
def test_each_stack_has_its_own_switch_for_a_dry_run(options, dry_run):
    assert neuron(**options).dry_run is dry_run

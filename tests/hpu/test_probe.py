"""What the plugin makes of a machine's files, packages and variables."""

import pytest

from accelerators import Status, get_device
from support.hpu import EAGER, LAZY, attribute, hpu, machine
from support.processes import run_python

pytestmark = pytest.mark.quick


def bridge(release, torch):
    return {"packages": {"habana-torch-plugin": release} | ({"torch": torch} if torch else {})}


@pytest.mark.parametrize(
    ("chip", "model"),
    [
        ("GAUDI", "Gaudi"),
        ("GAUDI HL2000M SEC", "Gaudi"),
        ("GAUDI2", "Gaudi2"),
        ("GAUDI2D", "Gaudi2"),
        ("GAUDI3 HL-338", "Gaudi3"),
        ("GAUDI4", "Gaudi4"),
    ],
)
def test_each_card_counts_once(chip, model):
    device = get_device(host=machine(chip))
    assert (device.name, device.device_type, device.distributed_backend) == ("hpu", "hpu", "hccl")
    assert (device.probe().count, device.probe().model) == (8, model)


def test_the_old_layout_counts_too():
    files = {"/dev/hl1": "", "/dev/hl_controlD1": ""}
    files |= {f"/sys/class/habanalabs/{name}/device_type": "GAUDI\n" for name in ("hl0", "hl1", "hl_controlD1")}
    probe = hpu(modules=[], files=files).probe()
    assert (probe.status, probe.count, probe.model) == (Status.available, 1, "Gaudi")


@pytest.mark.parametrize(
    "options",
    [
        {"modules": []},
        {"modules": [], "packages": {}},
        {"modules": [], "PT_HPU_LAZY_MODE": "junk", "HABANA_VISIBLE_MODULES": ""},
        {"chip": "GOYA"},
        {"chip": "GOYA", "driver": False},
        {"modules": [0], "files": {attribute(0, "vendor"): "0x8086\n"}},
    ],
    ids=["package alone", "nothing", "stray variables", "Goya", "Goya on the bus", "Intel NPU"],
)
def test_only_a_gaudi_counts(options):
    assert hpu(**options).probe().status is Status.no_hardware


@pytest.mark.parametrize(
    ("options", "status", "reason", "remedy"),
    [
        ({"driver": False}, "no_driver", "PCI bus", "modprobe habanalabs"),
        ({"granted": []}, "no_driver", "device node", "--runtime=habana"),
        ({"granted": [], "HABANA_RUNTIME_ERROR": "no such card"}, "no_driver", "no such card", "--runtime=habana"),
        ({"modules": [3], "denied": ["/dev/accel/accel0"]}, "no_driver", "may not open", "chmod"),
        ({"packages": {"habana-media-loader": "1.24.1.482"}}, "no_software", "habana-torch-plugin is not", "PyPI"),
        (bridge("1.18.0.524", "2.4.0a0+git74cd574"), "no_software", "too old", "image"),
        (bridge("1.23.0.695", None), "no_software", "needs torch", "image"),
        (bridge("1.23.0.695", "2.13.0+cu130"), "no_software", "needs torch 2.9, but torch 2.13.0", "Restore"),
        (bridge("1.24.1.482", "2.10.0+cpu"), "no_software", "needs torch 2.11", "Restore"),
        (bridge("1.20.0.543", "2.6.0+cpu"), "no_software", "Lazy mode needs", "PT_HPU_LAZY_MODE=0"),
        (bridge("1.24.0.1007", "2.10.0+cu128"), "no_software", "is neither", "torch==2.10.0+cpu"),
        (bridge("1.23.0.695", "2.9.0"), "no_software", "is neither", "torch==2.9.0+cpu"),
        ({"HABANA_VISIBLE_MODULES": " "}, "hidden", "empty", "Unset"),
        ({"HABANA_VISIBLE_MODULES": "all"}, "broken", "'all'", "0,1,2,3"),
        ({"HABANA_VISIBLE_MODULES": "0-99999999999"}, "broken", "0-99999999999", "0,1,2,3"),
        ({"HABANA_VISIBLE_MODULES": "1,1"}, "broken", "different", "0,1,2,3"),
        ({"HABANA_VISIBLE_MODULES": "0,1", "granted": [2, 3]}, "broken", "only 2,3", "Choose among"),
        ({"HLS_MODULE_ID": "first"}, "broken", "HLS_MODULE_ID='first'", "Unset"),
        ({"PT_HPU_LAZY_MODE": "true"}, "broken", "PT_HPU_LAZY_MODE='true'", "0 for eager"),
        ({"PT_ENABLE_INT64_SUPPORT": "yes"}, "broken", "PT_ENABLE_INT64_SUPPORT='yes'", "1 or 0"),
        ({"modules": [0], "files": {attribute(0, "status"): "Disabled\n"}}, "broken", "'Disabled'", "hl-smi"),
        (
            {"HABANA_VISIBLE_MODULES": "0,1", "files": {attribute(1, "status"): "Needs reset\n"}},
            "broken",
            "/dev/accel/accel1",
            "hl-smi",
        ),
    ],
)
def test_an_unusable_card_is_explained(options, status, reason, remedy):
    device = hpu(**options)
    probe = device.probe()
    assert (probe.status, probe.model) == (status, "Gaudi2")
    assert reason in probe.reason
    assert remedy in probe.remedy
    assert device.dtypes.narrowed["float64"] == "float32"


@pytest.mark.parametrize(
    "options",
    [
        bridge("1.19.0.561", "2.5.1a0+git6fc067b"),
        bridge("1.20.0.543", "2.6.0+cpu") | {"PT_HPU_LAZY_MODE": 0},
        bridge("1.23.0.695", "2.9.0+cu128"),
        bridge("1.24.1.482", "2.11.0+cpu"),
        bridge("1.24.1.482", "2.12.0+hpu_1.24.1-482.git0000000"),
        bridge("1.30.0.1", "2.20.0+cpu"),
        {"files": {attribute(0, "status"): "In reset after device release\n"}},
        {"HABANA_VISIBLE_DEVICES": "0"},
        {"HLS_MODULE_ID": 3},
    ],
)
def test_what_the_vendor_takes_is_available(options):
    probe = hpu(**options).probe()
    assert (probe.status, probe.count) == (Status.available, 8)


@pytest.mark.parametrize(
    ("chip", "packages", "mode", "switch", "stack", "narrow"),
    [
        ("GAUDI2", LAZY, None, None, "lazy", True),
        ("GAUDI2", LAZY, "", "", "lazy", True),
        ("GAUDI2", LAZY, "0", None, "eager", False),
        ("GAUDI2", LAZY, " 0\r", None, "eager", False),
        ("GAUDI2", LAZY, None, "True", "lazy", False),
        ("GAUDI3", EAGER, None, None, "eager", False),
        ("GAUDI3", EAGER, "1", None, "lazy", True),
        ("GAUDI3", EAGER, "2", None, "lazy", True),
        ("GAUDI3", EAGER, None, "0", "eager", True),
        ("GAUDI", LAZY, "0", None, "eager", True),
    ],
)
def test_int64_depends_on_chip_mode_and_variable(chip, packages, mode, switch, stack, narrow):
    env = {"PT_HPU_LAZY_MODE": mode, "PT_ENABLE_INT64_SUPPORT": switch}
    device = hpu(chip, packages=packages, **{name: value for name, value in env.items() if value is not None})
    assert (device.probe().stack, device.static_shapes) == (stack, stack == "lazy")
    assert device.dtypes.narrowed == {"float64": "float32"} | ({"int64": "int32"} if narrow else {})
    assert ("float16" in device.dtypes.autocast_alternatives) == (chip != "GAUDI")


def test_looking_imports_and_writes_nothing():
    script = """
        import json, os, sys
        before = dict(os.environ)
        from accelerators import Ranks, get_device
        device = get_device()
        seen = [device.name, device.place(Ranks()).physical, device.static_shapes, sorted(device.dtypes.narrowed)]
        heavy = [name for name in sys.modules if name.startswith(("torch", "habana"))]
        print(json.dumps([seen, heavy, before == os.environ]))
    """
    found = run_python(script, env={"ACCELERATORS_SIMULATE": "gaudi3-eager"}).json()
    assert found == [["hpu", "0", False, ["float64"]], [], True]

import pickle
import warnings

import pytest

import accelerators
from accelerators import (
    AcceleratorError,
    Device,
    DeviceUnavailableError,
    FallbackWarning,
    Host,
    PlacementError,
    Probe,
    Ranks,
    Status,
    UnknownDeviceError,
    get_device,
    list_devices,
)
from support.example import plugins_env
from support.processes import run_python

pytestmark = pytest.mark.quick

GPU = {
    "/sys/bus/pci/devices/0000:01:00.0/vendor": "0x10de\n",
    "/sys/bus/pci/devices/0000:01:00.0/class": "0x030200\n",
    "/proc/driver/nvidia/gpus/0000:01:00.0/information": "Model: \t\t NVIDIA A10\nDevice Minor: \t 0\n",
    "/dev/nvidia0": "",
    "/dev/nvidiactl": "",
}
JOB = {"RANK": "0", "WORLD_SIZE": "2"}


def gpu_host(*, cuda_torch=True, **env):
    build = {"cuda": "12.8"} if cuda_torch else {}
    return Host.from_snapshot(
        {"version": 1, "files": GPU, "env": env, "packages": {"torch": "2.9.0"}, "torch_build": build}
    )


@pytest.mark.parametrize(
    ("argument", "variable", "chosen"),
    [
        (None, "", "cuda"),
        (None, " CPU\r\n", "cpu"),
        ("Cuda ", "cpu", "cuda"),
        ("auto", "cpu", "cpu"),
        ("", " Auto", "cuda"),
    ],
)
def test_the_argument_wins_over_the_variable_which_wins_over_priority(argument, variable, chosen):
    assert get_device(argument, host=gpu_host(ACCELERATORS_DEVICE=variable)).name == chosen


def test_an_unknown_name_suggests_the_nearest():
    with pytest.raises(UnknownDeviceError, match=r"'nueron'\. Did you mean 'neuron'"):
        get_device("nueron")


def test_a_named_device_never_falls_back():
    with pytest.raises(DeviceUnavailableError) as raised:
        get_device("cuda", host=gpu_host(cuda_torch=False))
    assert raised.value.probe.status is Status.no_software and raised.value.probe.remedy.rstrip(".") in str(
        raised.value
    )


def test_falling_back_warns_once_and_in_a_job_is_an_error():
    with pytest.warns(FallbackWarning, match="cuda is unusable") as caught:
        assert get_device(host=gpu_host(cuda_torch=False)).name == "cpu"
    assert [warning.filename for warning in caught] == [__file__]
    with pytest.raises(DeviceUnavailableError, match="ACCELERATORS_DEVICE=cpu"):
        get_device(host=gpu_host(cuda_torch=False, **JOB))


@pytest.mark.parametrize("env", [{"CUDA_VISIBLE_DEVICES": ""}, {"ACCELERATORS_DEVICE": "cpu"}])
def test_hardware_that_is_passed_over_on_purpose_gives_neither(env):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert get_device(host=gpu_host(cuda_torch=False, **env, **JOB)).name == "cpu"


def test_every_device_is_listed_with_the_best_first():
    devices = list_devices(host=gpu_host())
    assert [device.name for device in devices][:2] == ["cuda", "cpu"]
    assert {"neuron", "hpu", "tpu", "xpu", "mps"} < {device.name for device in devices}
    assert all(isinstance(device, Device) for device in devices)


def test_a_replayed_device_decides_but_does_not_activate():
    device = get_device(host=gpu_host())
    assert device.place(Ranks()).device == "cuda:0"
    for use in (device.activate, device.init_process_group, lambda: device.torch_device):
        with pytest.raises(DeviceUnavailableError, match="replayed host"):
            use()


def test_devices_pickle_by_name():
    assert pickle.loads(pickle.dumps(get_device("cpu"))) is get_device("cpu")


def test_every_error_pickles_and_has_one_base():
    kinds = [getattr(accelerators, name) for name in accelerators.__all__ if name.endswith("Error")]
    for kind in kinds:
        copy = pickle.loads(pickle.dumps(kind("the cause")))
        assert isinstance(copy, AcceleratorError) and (type(copy), str(copy)) == (kind, "the cause")
    probe = Probe(Status.hidden, reason="why", remedy="how")
    assert pickle.loads(pickle.dumps(DeviceUnavailableError("text", probe))).probe == probe


class Counted(accelerators.BaseDevice):
    name, device_type, distributed_backend = "counted", "npu", "gloo"

    def __init__(self, count):
        super().__init__(Host.from_snapshot({"version": 1}))
        self.count = count

    def probe(self):
        return Probe(Status.available, self.count)


def test_the_default_placement():
    third = Ranks(2, 3, local_world_size=3)
    assert [Counted(count).place(third).device for count in (4, None, 1)] == ["npu:2", "npu:2", "npu:0"]
    with pytest.raises(PlacementError, match="3 ranks on this host need a counted device each, but 2 are visible"):
        Counted(2).place(Ranks(0, 3, local_world_size=3))
    with pytest.raises(PlacementError, match="no local rank"):
        Counted(2).place(Ranks(0, 2))


def plugin(name, *, priority=100, probe="return Probe('available', 1, model=__name__)"):
    return f"""
        from accelerators import BaseDevice, Probe, get_device, hookimpl, register
        class Mine(BaseDevice):
            name, device_type, distributed_backend, priority = {name!r}, "cpu", "gloo", {priority}
            def probe(self):
                {probe}
        @hookimpl
        def accelerators_devices(host):
            return [Mine(host)]
    """


def hook(body, name="accelerators_devices(host)"):
    return f"from accelerators import hookimpl\n@hookimpl\ndef {name}:\n    {body}"


REPORT = """
    import json, sys, warnings
    from accelerators import AcceleratorError, get_device, list_devices
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            chosen = [get_device(*sys.argv[1:]).name, get_device(*sys.argv[1:]).probe().model]
        except AcceleratorError as error:
            chosen = [type(error).__name__, str(error)]
    broken = {d.name: d.probe().reason for d in list_devices() if d.probe().status == "broken"}
    print(json.dumps({"chosen": chosen, "broken": broken, "warnings": [str(each.message) for each in caught]}))
"""

BROKEN = {
    "raises": ("raise OSError('no libdriver.so')", "no libdriver.so"),
    "exits": ("import sys; sys.exit(3)", "SystemExit"),
    "syntax": ("def (", "SyntaxError"),
    "empty": ("", "hookimpl"),
    "misspelt": (hook("return []", "accelerators_device(host)"), "accelerators_device"),
    "signature": (hook("return []", "accelerators_devices(machine)"), "machine"),
    "hook": (hook("raise KeyError('x')"), "KeyError"),
    "nonsense": (hook("return [42]"), "42"),
    "number": (hook("return 42"), "not iterable"),
    "launcher": (hook("return ['slurm']", "accelerators_launchers()"), "Launcher"),
    "probe": (plugin("probe", probe="raise SystemExit('no')"), "SystemExit"),
    "answer": (plugin("answer", probe="return True"), "not a Probe"),
    "name": (plugin("Upper"), "lower case"),
}


def test_broken_plugins_are_listed_and_harm_no_other(tmp_path):
    sources = {name: source for name, (source, _) in BROKEN.items()}
    report = run_python(REPORT, env=plugins_env(tmp_path, sound=plugin("sound"), **sources)).json()
    assert report["chosen"] == ["sound", "plugin_sound"] and report["warnings"] == []
    assert report["broken"].keys() == BROKEN.keys()
    for name, (_, cause) in BROKEN.items():
        assert cause in report["broken"][name]


def test_a_broken_plugin_makes_the_cpu_a_fallback_until_it_is_disabled(tmp_path):
    env = plugins_env(tmp_path, noisy="raise SystemExit('imported')")
    (warning,) = run_python(REPORT, env=env).json()["warnings"]
    assert "noisy-dist" in warning and "ACCELERATORS_DISABLE_PLUGINS=noisy" in warning
    report = run_python(REPORT, env=env | {"ACCELERATORS_DISABLE_PLUGINS": "other, Noisy "}).json()
    assert report["warnings"] == [] and report["broken"] == {}


def test_a_stranger_replaces_a_shipped_device(tmp_path):
    assert run_python(REPORT, "hpu", env=plugins_env(tmp_path, mine=plugin("hpu"))).json()["chosen"][1] == "plugin_mine"


def test_two_strangers_conflict_only_when_that_name_is_chosen(tmp_path):
    env = plugins_env(tmp_path, first=plugin("npu"), second=plugin("npu"))
    kind, message = run_python(REPORT, env=env).json()["chosen"]
    assert kind == "PluginError" and "first-dist and second-dist" in message
    assert run_python(REPORT, "cpu", env=env).json()["chosen"][0] == "cpu"


def test_a_tie_goes_by_name_with_a_warning(tmp_path):
    report = run_python(REPORT, env=plugins_env(tmp_path, a=plugin("zeta"), b=plugin("alpha"))).json()
    assert report["chosen"][0] == "alpha" and "alpha and zeta" in report["warnings"][0]


def test_registering_in_process_changes_the_choice():
    script = (
        plugin("notebook")
        + """
        import sys
        assert get_device().name == "cpu"
        register(sys.modules[__name__])
        assert get_device().name == "notebook" and get_device() is get_device("notebook")
    """
    )
    run_python(script).check()

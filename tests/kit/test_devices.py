"""Our own devices pass the kit that strangers get."""

import pytest

from accelerators.testing import DeviceConformance
from support.example import example_env


class Kit(DeviceConformance):
    # The default backend for the CPU calls a C++ compiler, which takes a minute.
    compile_options = {"backend": "aot_eager"}  # noqa: RUF012


@pytest.mark.full
class TestCPU(Kit):
    device_name, nproc = "cpu", 3


class TestExample(Kit):
    device_name, env = "example", example_env()


class TestGaudiLazy(DeviceConformance):
    device_name, preset = "hpu", "gaudi2-lazy"


@pytest.mark.full
class TestGaudiEager(DeviceConformance):
    device_name, preset = "hpu", "gaudi3-eager"


@pytest.mark.full
class TestNeuronNative(DeviceConformance):
    device_name, preset = "neuron", "trn2-native"


@pytest.mark.full
class TestTPUNative(DeviceConformance):
    device_name, preset = "tpu", "tpu-v6e-native"


@pytest.mark.xla
class TestNeuronXLA(DeviceConformance):
    device_name, preset = "neuron", "trn1-xla"


@pytest.mark.xla
@pytest.mark.full
class TestTPUXLA(DeviceConformance):
    device_name, preset = "tpu", "tpu-v4-xla"

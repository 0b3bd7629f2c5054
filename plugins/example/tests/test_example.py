from accelerators.testing import DeviceConformance


class TestExample(DeviceConformance):
    device_name = "example"

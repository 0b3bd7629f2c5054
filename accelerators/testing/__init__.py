"""The conformance kit: subclass `DeviceConformance` in a pytest file to test a device against the whole contract."""

from accelerators.testing._conformance import DeviceConformance

__all__ = ["DeviceConformance"]

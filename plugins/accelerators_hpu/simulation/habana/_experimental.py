"""Stands in for `habana_frameworks.torch.utils.experimental`, where frameworks ask for the chip.

After torch/utils/experimental/__init__.py and csrc/bindings.cpp. Only the names of the chips are the vendor's.
"""

import enum

from accelerators_hpu.simulation.habana import _native


class synDeviceType(enum.IntEnum):
    synDeviceGaudi = enum.auto()
    synDeviceGaudi2 = enum.auto()
    synDeviceGaudi3 = enum.auto()


def _get_device_type() -> int:
    return synDeviceType[f"synDevice{_native.MACHINE.chip.title()}"]


def _is_fp16_supported() -> bool:
    return _get_device_type() != synDeviceType.synDeviceGaudi

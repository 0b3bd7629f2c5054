"""Choosing a device."""

# A pickled device names `accelerators.registry._unpickle`.
from accelerators.registry._select import _unpickle as _unpickle
from accelerators.registry._select import get_device, list_devices

__all__ = ["get_device", "list_devices"]

_unpickle.__module__ = __name__

"""`XLADevice`: the base of any plugin that is built on torch_xla. Importing this imports no torch."""

from accelerators.xla._device import XLADevice

__all__ = ["XLADevice"]

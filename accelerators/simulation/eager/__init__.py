"""A real torch device type that computes on the CPU, and a process group for it, on which stand-ins are built.

Importing this imports torch, so only a preset's stand-in modules do.
"""

from accelerators.simulation.eager._device import EagerDevice
from accelerators.simulation.eager._group import StrictProcessGroup

__all__ = ["EagerDevice", "StrictProcessGroup"]

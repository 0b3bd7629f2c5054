"""`Host`: the only way that probes and launchers see the machine."""

from accelerators.host._base import Host

__all__ = ["Host"]

"""The import path that `Launcher` had in 0.1."""

from accelerators._interfaces.launcher import Launcher

__all__ = ["Launcher"]

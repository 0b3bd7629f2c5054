"""`Preset`: one machine that the simulator can give a process."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Preset:
    """A vendor's machine: what its files show, and stand-ins for its modules. Making one imports nothing."""

    name: str
    """What `--simulate` and `ACCELERATORS_SIMULATE` call it, in lower case."""
    description: str
    """The machine, in a few words."""
    device: str
    """The name of the device that it provides."""
    snapshot: Callable[[], Mapping[str, Any]]
    """Builds its host snapshot. `env` holds what such a machine has set; the process's own values win."""
    modules: Mapping[str, str] = field(default_factory=dict, hash=False)
    """For each module of the vendor, the module whose source runs under that name when it is imported."""
    setup: str | None = None
    """`"module:function"`, called once before any of them is imported. It must not import torch."""
    autoload: str | None = None
    """`"module:function"`, called at the end of `import torch`, as the vendor's `torch.backends` entry point is."""
    requires: Mapping[str, str] = field(default_factory=dict, hash=False)
    """Real distributions that it runs on, each with its oldest version: `{"torch-xla": "2.9"}`."""

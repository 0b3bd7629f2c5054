"""Stands in for `torch_neuronx.profiling`, after torch_neuronx/profiling.py. Only torch's own trace is written."""

import enum
import os
import time
from pathlib import Path
from typing import Any

from torch._C._profiler import _ExperimentalConfig

ProfileMode = enum.Enum("ProfileMode", ["DEVICE", "RUNTIME", "CPU_UTIL", "HOST_MEMORY"])


class NeuronConfig(_ExperimentalConfig):
    def __init__(self, modes: list[ProfileMode] | None = None, *, profile_output_dir: str | None = None) -> None:
        super().__init__()
        if modes is not None and not (modes and all(isinstance(mode, ProfileMode) for mode in modes)):
            raise ValueError(f"Expected at least one ProfileMode, got {modes}")
        self.profile_output_dir = profile_output_dir


class NeuronProfiler:
    def __init__(self, config: NeuronConfig) -> None:
        if config.profile_output_dir is None:
            raise ValueError("The NeuronConfig has no profile_output_dir")
        self._folder = config.profile_output_dir

    def export_trace(self, prof: Any, filename: str = "trace.json") -> None:
        # The runtime's layout, from "Capture profiles with Neuron Explorer" in the SDK's documentation.
        session = Path(self._folder, f"i-simulated_pid_{os.getpid()}", str(time.time_ns()))
        session.mkdir(parents=True)
        prof.export_chrome_trace(str(session / filename))

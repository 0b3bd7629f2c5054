"""torch_tpu/_internal/profiler/: profiler_config.py, and the plugin for torch's profiler in tpu_profiler_plugin.cc."""

from __future__ import annotations

import functools
import os
import socket
import time
from pathlib import Path
from typing import Any

import torch
from torch._C._profiler import _ExperimentalConfig


class TpuProfilerConfig(_ExperimentalConfig):
    def __init__(self, *, run_dir: os.PathLike[str] | str | None = None, **tracer_options: Any) -> None:
        super().__init__()
        self._run_dir = run_dir


def install() -> None:
    """The chip's events go into a file of their own, named by the second and the host. Here it holds none."""
    profile: Any = torch.profiler.profile
    stock_stop = profile.stop_trace

    @functools.wraps(stock_stop)
    def stop_trace(self: Any) -> None:
        stock_stop(self)
        run_dir = os.environ.get("TPU_PROFILER_OUTPUT_DIR") or getattr(self.experimental_config, "_run_dir", None)
        if run_dir and torch.profiler.ProfilerActivity.PrivateUse1 in self.activities:
            folder = Path(run_dir, "plugins", "profile", time.strftime("%Y_%m_%d_%H_%M_%S"))
            folder.mkdir(parents=True, exist_ok=True)
            (folder / f"{socket.gethostname()}.xplane.pb").touch()

    profile.stop_trace = stop_trace

"""Stands in for `habana_frameworks.torch.activity_profiler`, after torch/activity_profiler/activity_profiler.py.

The import replaces two of torch's names. Where the vendor adds the card's events to a trace, this adds a mark.
"""

import enum
from collections.abc import Collection
from typing import Any

import torch

_Activity = enum.Enum("_Activity", ["CPU", "CUDA", "HPU"])
_STOCK = torch.profiler.ProfilerActivity
_OPTIONS = {"schedule", "on_trace_ready", "record_shapes", "profile_memory", "experimental_config", "use_cuda"}
_OPTIONS |= {"with_stack", "with_flops", "with_modules"}


class _Profile(torch.profiler.profile):
    def __init__(
        self, *, activities: Collection[Any] | None = None, debug_activities: Any = None, **options: Any
    ) -> None:
        for name in options.keys() - _OPTIONS:
            raise TypeError(f"__init__() got an unexpected keyword argument {name!r}")
        wanted = (_Activity.CPU, _Activity.HPU) if activities is None else activities
        self.hpu_profiling_active = _Activity.HPU in wanted
        # Members of torch's own enum, imported before the bridge was, are not recognised.
        stock = [getattr(_STOCK, each.name) for each in (_Activity.CPU, _Activity.CUDA) if each in wanted]
        super().__init__(activities=stock, **options)

    def start_trace(self) -> None:
        super().start_trace()
        if self.hpu_profiling_active:
            self.add_metadata("simulated_device", "hpu")


vars(torch.profiler).update(profile=_Profile, ProfilerActivity=_Activity)

"""The state of `torch_neuronx._C`: when the runtime starts, and which device indices a process may use."""

from __future__ import annotations

import os

import torch

from accelerators.simulation.eager import EagerDevice
from accelerators_neuron.simulation import _nrt
from accelerators_neuron.simulation._machines import TRN2


class Runtime:
    """torch_neuronx/csrc/core/NeuronDevice.cpp. A group makes the local rank the index of the process's one core."""

    def __init__(self) -> None:
        self.first_index = 0
        self.local_world_size: int | None = None
        self._cores: int | None = None
        self._generators: int | None = None
        self._owner: int | None = None
        # float64 is computed as float32 (README.md). By default int64 keeps its upper half in some operators, but not
        # in sums, indexing or collectives (torch_neuronx/int64_policy.py); here it never does.
        narrowed = {torch.float64: torch.float32}
        if os.environ.get("TORCH_NEURONX_INT64_MODE", "").strip().lower() not in ("native_strict", "cpu_fallback"):
            narrowed[torch.int64] = torch.int32
        self.device = EagerDevice(
            "neuron", total_memory=TRN2.core_memory, on_first_use=self._start, indices=self.indices, narrowed=narrowed
        )

    @property
    def in_bad_fork(self) -> bool:
        return self._owner not in (None, os.getpid())

    def core_count(self) -> int:
        return self._cores or _nrt.visible_count(TRN2, os.environ)

    def count_generators(self) -> int:
        """`initNeuronGenVector`: one for each device, counted at the first call and never again."""
        self._generators = self._generators or self.local_world_size or self.core_count()
        return self._generators

    def indices(self) -> range:
        if self.in_bad_fork:  # torch_neuronx/__init__.py, _lazy_init
            raise RuntimeError("Cannot re-initialize Neuron runtime in forked subprocess")
        return range(self.first_index, self.first_index + self.core_count())

    def _start(self) -> None:
        self._cores, self._owner = _nrt.take_cores(TRN2, os.environ), os.getpid()
        # `_lazy_init` in torch_neuronx/__init__.py ends by asking for the current device's generator.
        if self.first_index >= self.count_generators():
            raise RuntimeError("Expected idx >= 0 && idx < num_devices to be true, but got false.")


runtime = Runtime()

"""Stands in for the native `torch_neuronx`, after torch_neuronx/__init__.py."""

import importlib
import os

_fallback_ops: set[str] = set()  # `FallbackOpTracker`. Here every operator has a kernel.


def _autoload() -> None:
    """The `torch.backends` entry point. Importing this module does the work, during which torch looks this up."""


def _load() -> None:
    import torch  # noqa: F401

    from accelerators_neuron.simulation.native import _lanes
    from accelerators_neuron.simulation.native._backend import NeuronGroup
    from accelerators_neuron.simulation.native._runtime import runtime

    for name in ("NEURON_RT_ALLOW_LEGACY_NEFF", "NEURON_RT_DBG_ZEROCOPY", "NEURON_RT_MAP_HBM"):
        os.environ.setdefault(name, "1")
    os.environ.setdefault("NEURON_LOGICAL_NC_CONFIG", "2")
    runtime.device.register(importlib.import_module("torch_neuronx.neuron"))
    _lanes.install()
    runtime.device.add_compile_backend("neuron", importlib.import_module("torch_neuronx.metrics")._count_compilation)
    NeuronGroup.register()


def is_neuron_runtime_initialized() -> bool:
    return bool(importlib.import_module("torch_neuronx.neuron").is_initialized())


def get_fallback_ops() -> list[str]:
    return list(_fallback_ops)


_load()

"""Stands in for `libneuronxla.libneuronpjrt_path`, from which torch_xla/__init__.py sets NEURON_LIBRARY_PATH."""

import os


def libneuronpjrt_path() -> str:
    """Never loaded, since the simulator has already pinned torch_xla to its CPU runtime."""
    return os.path.join(os.path.dirname(__file__), "libneuronpjrt.so")

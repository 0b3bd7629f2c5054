"""Stands in for the XLA stack's `torch_neuronx`, whose import loads torch_xla.

The real package's `xla.init()` is not published. Without it, torch_xla/__init__.py runs the set-up that AWS contributed
to torch_xla itself, so the rewrite of NEURON_RT_VISIBLE_CORES and the default root communicator are real code.
"""

import importlib as _importlib

_importlib.import_module("torch_xla")

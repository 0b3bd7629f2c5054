"""Stands in for the XLA stack's `torch_neuronx`. Importing either it or torch_xla loads the other.

The real package's `xla.init()` is not published. Without it, torch_xla/__init__.py runs the set-up that AWS contributed
to torch_xla itself, so the rewrite of NEURON_RT_VISIBLE_CORES and the default root communicator are real code. That
set-up lacks the defaults below, which are those of AWS's page "PyTorch NeuronX Environment Variables".
"""

import importlib as _importlib
import os as _os

_os.environ.setdefault("XLA_DISABLE_FUNCTIONALIZATION", "1")
if "1" in (_os.environ.get("XLA_USE_BF16"), _os.environ.get("XLA_DOWNCAST_BF16")):
    _os.environ.setdefault("NEURON_RT_STOCHASTIC_ROUNDING_EN", "1")  # The simulator still rounds to nearest.

_importlib.import_module("torch_xla")

"""Stands in for `torch_neuronx.python_ops.nki_kernels.rng_state`: the generator on the chip, which dropout uses.

The real state is the six words of lane 0. This one has as many as the simulated device's generator needs.
"""

import torch as _torch

from accelerators_neuron.simulation.native import _lanes
from accelerators_neuron.simulation.native._runtime import runtime as _runtime

_has_nki_rng = True


def get_rng_state() -> _torch.Tensor:
    return _runtime.device.get_rng_state().view(_torch.uint32).to("neuron")


def set_rng_state(seed: _torch.Tensor) -> None:
    """As `_set_device_rng_seed` in torch_neuronx/neuron.py calls it: with one row of int32 on the device."""
    if (seed.device.type, seed.dtype, seed.shape[:-1]) != ("neuron", _torch.int32, (1,)):
        raise RuntimeError(f"set_rng_state got {seed.dtype} of shape {tuple(seed.shape)} on {seed.device}")
    _runtime.device.set_rng_state(seed.cpu().view(_torch.uint8).flatten().clone())
    _lanes.rebuild()

"""Stands in for `habana_frameworks.torch.utils.internal`, after torch/utils/internal.py."""

from accelerators_hpu.simulation.habana import _native


def is_lazy() -> bool:
    return _native.LAZY

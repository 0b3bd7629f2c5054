"""Stands in for `habana_frameworks.torch.hpu.random`, after torch/hpu/random.py. A process has one generator."""

from collections.abc import Sequence
from typing import Any

import torch

from accelerators_hpu.simulation.habana import _native


def get_rng_state(device: Any = "hpu") -> torch.Tensor:
    if _native.index_of(device) != 0:
        raise RuntimeError("hpu get_rng_state supports only device 0")
    return _native.device.get_rng_state()


def set_rng_state(new_state: torch.Tensor, device: Any = "hpu") -> None:
    if _native.index_of(device) != 0:
        raise RuntimeError("hpu set_rng_state supports only device 0")
    _native.device.set_rng_state(new_state)


def get_rng_state_all() -> list[torch.Tensor]:
    return [get_rng_state(0)]


def set_rng_state_all(new_states: Sequence[torch.Tensor]) -> None:
    if len(new_states) != 1:
        raise RuntimeError(f"hpu set_rng_state_all takes one state, not {len(new_states)}")
    set_rng_state(new_states[0], 0)


def manual_seed(seed: int) -> None:
    _native.device.manual_seed(int(seed))


def manual_seed_all(seed: int) -> None:
    manual_seed(seed)


if _native.MACHINE.recent:  # DTensor calls these around each use of the generator.

    def set_rng_ctx(rng_ctx: str = "philox") -> None:
        """The vendor switches to a Philox generator. The simulated device has only one kind."""
        if rng_ctx != "philox":
            raise ValueError(f"Unsupported RNG context: {rng_ctx}")

    unset_rng_ctx = set_rng_ctx

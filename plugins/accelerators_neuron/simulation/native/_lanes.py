"""The chip's generator, after nkilib/experimental/rng/rng.py in aws-neuron/nki-library.

It has 128 lanes, and every draw advances all of them. Its saved state is lane 0 alone, from which a write rebuilds the
rest. Dropout takes a small mask from lane 0, and a large one from all lanes. Here lane 0 is the simulated device's
generator, and one seed stands for the other 127.
"""

from __future__ import annotations

import zlib

import torch

from accelerators_neuron.simulation.native._runtime import runtime

_TILE = 224 * 1024 // 4  # The int32 numbers that fit in one partition of Trainium2's buffer.

_device = runtime.device
_library = torch.library.Library("aten", "IMPL")
_other_lanes = 0


def install() -> None:
    _library.impl("dropout", _dropout, "AutogradPrivateUse1")
    rebuild()


def rebuild() -> None:
    """`_set_per_lane_rng_state`, which follows every write of lane 0."""
    global _other_lanes
    _other_lanes = zlib.crc32(bytes(_device.get_rng_state().tolist()))


def _dropout(values: torch.Tensor, p: float, train: bool) -> torch.Tensor:
    global _other_lanes
    if not train or p == 0 or values.numel() == 0:
        return values
    if type(values) not in (torch.Tensor, torch.nn.Parameter):  # It is being traced.
        return torch.native_dropout(values, p, train)[0]
    _other_lanes = zlib.crc32(b"advance", _other_lanes)
    if values.numel() < _TILE:
        return torch.native_dropout(values, p, train)[0]
    torch.rand(1, device=values.device)  # Lane 0 advances too.
    lane_0 = _device.get_rng_state()
    _device.manual_seed(_other_lanes)
    try:
        return torch.native_dropout(values, p, train)[0]
    finally:
        _device.set_rng_state(lane_0)

"""Noticing that a program changes weights or averaged gradients in place, and in another way on each rank.

Loading and clipping change them too, so only the values can tell. Comparing those waits for the device, so it is done
at the first step only.
"""

from __future__ import annotations

from collections.abc import Mapping

import torch
from torch import Tensor
from torch.nn import Parameter

from accelerators.distributed.ddp.replicas import ReplicaError
from accelerators.distributed.ddp.sync import ReplicaSync

_SAMPLES = 16


def require_same_weights(parameters: Mapping[str, Tensor | None], sync: ReplicaSync) -> None:
    if odd := _differing(parameters, sync):
        raise ReplicaError(
            f"{len(odd)} parameters, first {odd[0]!r}, were changed after data_parallel(), and now differ between the "
            "ranks. Initialize or load them before that call, which gives every rank rank 0's, or alike on all ranks. "
            "If the forward pass changes them, as Embedding(max_norm=) does, use shard(), which keeps them equal."
        )


def require_same_gradients(gradients: Mapping[str, Tensor | None], sync: ReplicaSync) -> None:
    if odd := _differing(gradients, sync):
        raise ReplicaError(
            f"The gradients of {len(odd)} parameters, first {odd[0]!r}, were changed after they were averaged, and now "
            "differ between the ranks, so this step would pull the ranks' weights apart. Add the same values on every "
            "rank, or average a gradient again with group.all_reduce(gradient, 'mean')."
        )


@torch.no_grad()
def _differing(tensors: Mapping[str, Tensor | None], sync: ReplicaSync) -> list[str]:
    """Compares a few elements of each tensor that all ranks give."""
    plain = {name: each for name, each in tensors.items() if each is not None and _is_plain(each)}
    givers = dict(zip(tensors, sync.add_up([name in plain for name in tensors]), strict=True))
    if not (names := [name for name in plain if givers[name] == sync.process_group.size()]):
        return []
    samples = [_sample(plain[name]).to(sync.device.torch_device) for name in names]
    own = torch.cat(samples)
    first = own.clone()
    sync.broadcast([first])
    sizes = [len(each) for each in samples]
    differs = [
        # Ranks on unlike hardware may round a clipping factor differently.
        not torch.allclose(mine, theirs, max(1e-4, 2 * torch.finfo(plain[name].dtype).eps), 1e-30, equal_nan=True)
        for name, mine, theirs in zip(names, own.cpu().split(sizes), first.cpu().split(sizes), strict=True)
    ]
    return [name for name, count in zip(names, sync.add_up(differs), strict=True) if count]


def _is_plain(tensor: Tensor) -> bool:
    is_dense = type(tensor) in (Tensor, Parameter) and tensor.layout is torch.strided
    return is_dense and tensor.is_floating_point() and tensor.numel() > 0


def _sample(tensor: Tensor) -> Tensor:
    return tensor.flatten()[:: max(1, tensor.numel() // _SAMPLES)].float()

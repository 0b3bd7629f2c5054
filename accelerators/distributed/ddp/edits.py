"""Noticing that a program edits averaged gradients in place, and in another way on each rank.

Clipping is an edit too, so only the values can tell. Comparing them waits for the device, so it is done at one step.
"""

from __future__ import annotations

from collections.abc import Mapping

import torch
from torch import Tensor

from accelerators.distributed.ddp.replicas import ReplicaError
from accelerators.distributed.ddp.sync import ReplicaSync

_SAMPLES = 16


@torch.no_grad()
def require_same_edits(gradients: Mapping[str, Tensor | None], sync: ReplicaSync) -> None:
    """Compares a few elements of each gradient that all ranks give."""
    dense = {name: each for name, each in gradients.items() if each is not None and _is_plain(each)}
    givers = dict(zip(gradients, sync.add_up([name in dense for name in gradients]), strict=True))
    if not (names := [name for name in dense if givers[name] == sync.process_group.size()]):
        return
    samples = [_sample(dense[name]).to(sync.device.torch_device) for name in names]
    own = torch.cat(samples)
    first = own.clone()
    sync.broadcast([first])
    sizes = [len(each) for each in samples]
    differs = [
        # Ranks on unlike hardware may round a clipping factor differently.
        not torch.allclose(mine, theirs, max(1e-4, 2 * torch.finfo(dense[name].dtype).eps), 1e-30, equal_nan=True)
        for name, mine, theirs in zip(names, own.cpu().split(sizes), first.cpu().split(sizes), strict=True)
    ]
    if odd := [name for name, count in zip(names, sync.add_up(differs), strict=True) if count]:
        raise ReplicaError(
            f"The gradients of {len(odd)} parameters, first {odd[0]!r}, were changed after they were averaged, and now "
            "differ between the ranks, so this step would pull the ranks' weights apart. Add the same values on every "
            "rank, or average a gradient again with group.all_reduce(gradient, 'mean')."
        )


def _is_plain(gradient: Tensor) -> bool:
    return type(gradient) is Tensor and gradient.is_floating_point() and not gradient.is_sparse and gradient.numel() > 0


def _sample(gradient: Tensor) -> Tensor:
    return gradient.flatten()[:: max(1, gradient.numel() // _SAMPLES)].float()

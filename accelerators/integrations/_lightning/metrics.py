"""torchmetrics on our group. Its own gather gives the backend int64, which some round and others refuse."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
import torchmetrics.metric
from torchmetrics.utilities.distributed import gather_all_tensors

from accelerators import Group
from accelerators.upstream import Private, require

from . import subgroups

require("torchmetrics", [Private("torchmetrics.metric:Metric.sync", uses=("gather_all_tensors",))])


def route_metrics(group: Group, data_ranks: Sequence[int]) -> None:
    """While the group is open, every metric without a `dist_sync_fn` combines the states of these ranks.

    This replaces torchmetrics' default, because a metric in a callback or in a Fabric script is in no module of ours.
    """
    vars(torchmetrics.metric)["gather_all_tensors"] = functools.partial(_gather, group, data_ranks)


def _gather(ours: Group, data_ranks: Sequence[int], state: torch.Tensor, group: Any = None) -> list[torch.Tensor]:
    if ours.process_group is not dist.group.WORLD:
        return gather_all_tensors(state, group)
    if subgroups.is_subgroup(group):
        return [each.to(state.device) for each in subgroups.all_gather_uneven(ours.device, state, group)]
    states = ours.all_gather_object(state.detach().cpu())  # As objects, since their shapes may differ.
    return [state if rank == ours.rank else states[rank].to(state.device) for rank in data_ranks]

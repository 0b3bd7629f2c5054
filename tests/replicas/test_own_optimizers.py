"""Parameters outside the wrapped model that have an optimizer of their own."""

import contextlib
from itertools import product

import pytest
import torch
from torch import nn

from accelerators import CollectiveError
from support.ranks import on_ranks

on_each_engine = on_ranks("cpu", "trn1-xla", full=("gaudi3-eager",))


def model_and_optimizer(device, wrap="data_parallel"):
    model = getattr(device, wrap)(device.to(nn.Linear(3, 1)) if wrap == "data_parallel" else nn.Linear(3, 1))
    return model, torch.optim.SGD(model.parameters(), lr=0.01)


def scale_and_optimizer(device, value=1.0):
    scale = nn.Parameter(device.to(torch.tensor([value])))
    return scale, torch.optim.SGD([scale], lr=0.01)


def backward(device, group, model, scale):
    (model(device.to(torch.full((3,), group.rank + 2.0))) * scale).sum().backward()


@on_each_engine
@pytest.mark.parametrize("wrap", ["data_parallel", "shard"])
def test_a_shared_parameter_that_nobody_averages_is_refused(device, group, wrap):
    model, optimizer = model_and_optimizer(device, wrap)
    scale, own = scale_and_optimizer(device)
    refusals = []
    for step in (1, 2):
        backward(device, group, model, scale)
        device.step(optimizer, zero_grad=True)
        try:
            device.step(own, zero_grad=True)
        except CollectiveError as error:
            refusals.append((step, "nobody averages their gradients" in str(error)))
    # The first rank to step has nobody to differ from.
    assert sorted(group.all_gather_object(refusals)) == [[], *[[(2, True)]] * (group.world_size - 1)]


@on_ranks("cpu")
def test_a_direct_step_is_refused_although_the_gradients_were_equal_at_first(device, group):
    model, optimizer = model_and_optimizer(device)
    scale, own = scale_and_optimizer(device)
    refused_at = []
    for step in (1, 2, 3, 4):
        backward(device, group, model, scale * (step > 2))
        try:
            own.step()
        except CollectiveError:
            refused_at.append(step)
        optimizer.step()
    assert sorted(group.all_gather_object(refused_at)) == [[], *[[4]] * (group.world_size - 1)]


@on_each_engine
def test_two_that_start_alike_may_be_averaged_by_hand(device, group):
    model, optimizer = model_and_optimizer(device)
    (first, its), (second, other) = scale_and_optimizer(device), scale_and_optimizer(device)
    for _ in range(4):
        backward(device, group, model, first + 2 * second)
        first.grad, second.grad = group.all_reduce([first.grad, second.grad], "mean")
        for each in (optimizer, its, other):
            device.step(each, zero_grad=True)
    (values,) = set(group.all_gather_object((first.item(), second.item())))
    assert len({1, *values}) == 3


@on_ranks("cpu")
@pytest.mark.parametrize(
    ("wrap", "how"),
    [*product(["data_parallel", "shard"], ["another start", "one rank", "one batch"]), ("data_parallel", "no_sync")],
)
def test_a_rank_may_train_a_value_of_its_own(device, group, wrap, how):
    model, optimizer = model_and_optimizer(device, wrap)
    scale, own = scale_and_optimizer(device, 1.0 + group.rank * (how == "another start"))
    for _ in range(4):
        if how == "one batch":
            scale, own = scale_and_optimizer(device)
        for _ in range(2):
            backward(device, group, model, scale)
            if how != "one rank" or group.rank == 0:
                with model.no_sync() if how == "no_sync" else contextlib.nullcontext():
                    device.step(own, zero_grad=True)
        device.step(optimizer, zero_grad=True)
    assert len(set(group.all_gather_object(scale.item()))) > 1

"""Backward passes that torch's DDP does not expect. The reference is one CPU process on the whole batch."""

import contextlib
import copy
from collections import OrderedDict

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from accelerators import CollectiveError
from support.ranks import on_ranks

on_eager = on_ranks("cpu", full=("gaudi3-eager",))


def pair(device, wrap="data_parallel", **options):
    torch.manual_seed(0)
    reference = nn.Sequential(OrderedDict(body=nn.Linear(3, 3), tanh=nn.Tanh(), head=nn.Linear(3, 1)))
    module = copy.deepcopy(reference)
    return reference, getattr(device, wrap)(module if wrap == "shard" else device.to(module), **options)


def assert_trains_alike(device, group, reference, model, passes):
    """`passes(model, net, batch, step)` runs the forward and backward passes of one step."""
    batches = torch.randn(3, group.world_size, 2, 3, generator=torch.Generator().manual_seed(1))
    for step, batch in enumerate(batches):
        passes(reference, reference, batch, step)
        torch.optim.SGD(reference.parameters(), lr=0.1).step()
        reference.zero_grad()
        passes(model, model.module, device.to(batch[group.rank]), step)
        device.step(torch.optim.SGD(model.parameters(), lr=0.1), zero_grad=True)
    assert_close(group.broadcast_object(device.full_state_dict(model)), dict(reference.state_dict()))
    assert_close(model(device.to(batches[0])).cpu(), reference(batches[0]))


def plain(model, net, batch, step):
    model(batch).square().mean().backward()


def gradient_penalty(model, net, batch, step):
    batch = batch.detach().requires_grad_()
    (slope,) = torch.autograd.grad((output := model(batch)).sum(), batch, create_graph=True)
    (output.square().mean() + slope.square().mean()).backward()


def saliency_first(model, net, batch, step):
    inputs = batch.detach().requires_grad_()
    torch.autograd.grad(model(inputs).sum(), inputs)
    plain(model, net, batch, step)


def accumulating(model, net, batch, step):
    with getattr(model, "no_sync", contextlib.nullcontext)():
        plain(model, net, batch * 2, step)
    plain(model, net, batch, step)


def failing_first(model, net, batch, step):
    if step == 0:
        with net.body.weight.register_hook(lambda gradient: 1 / 0), pytest.raises(ZeroDivisionError):
            plain(model, net, batch, step)
        net.zero_grad()
    plain(model, net, batch, step)


@on_eager
@pytest.mark.parametrize("passes", [gradient_penalty, saliency_first, accumulating, failing_first])
def test_a_static_graph_is_learned_from_the_first_averaged_pass(device, group, passes):
    assert_trains_alike(device, group, *pair(device, static_graph=True), passes)


@on_eager
@pytest.mark.parametrize("find_unused", [False, True])
def test_freezing_between_the_forward_and_the_backward_pass(device, group, find_unused):
    def passes(model, net, batch, step):
        loss = model(batch).square().mean()
        net.body.requires_grad_(step != 1)
        loss.backward()
        net.body.requires_grad_(True)

    assert_trains_alike(device, group, *pair(device, find_unused_parameters=find_unused), passes)


@on_eager
def test_a_layer_that_was_first_used_past_the_wrapper_is_averaged_through_it(device, group):
    def passes(model, net, batch, step):
        if step == 1:
            torch.default_generator.manual_seed(2)
            net.append(nn.Linear(1, 1).to(batch.device))
        plain(net if step == 1 else model, net, batch, step)

    assert_trains_alike(device, group, *pair(device), passes)


@on_ranks("cpu", full=("gaudi3-eager", "trn1-xla"))
@pytest.mark.parametrize("wrap", ["data_parallel", "shard"])
def test_assigning_through_the_wrapper_changes_the_module(device, group, wrap):
    def passes(model, net, batch, step):
        if step == 1:
            torch.default_generator.manual_seed(2)
            model.head = nn.Linear(model.head.in_features, 2).to(batch.device)
            model.scale *= 3
        (model(batch).square().mean() * net.scale).backward()

    reference, model = pair(device, wrap)
    reference.scale = model.module.scale = 1.0
    assert_trains_alike(device, group, reference, model, passes)
    assert [name for name, _ in model.named_children()] == ["module"]


@on_ranks("cpu")
def test_the_wrappers_own_attributes_stay_apart_from_the_modules(device, group):
    module = nn.Linear(3, 1)
    module.logger = module.reducer = module.device = "the module's"
    wrapped = device.data_parallel(module)
    for model in (wrapped, copy.deepcopy(wrapped)):
        model(torch.ones(3)).backward()
        assert {model.module.logger, model.module.reducer, model.module.device} == {"the module's"}


@on_ranks("cpu", full=("trn1-xla",))
def test_a_new_layer_that_trains_alone_past_the_wrapper_is_refused_once(device, group):
    _, model = pair(device)
    model.requires_grad_(False).module.head = device.to(nn.Linear(3, 1))
    optimizer, batch = torch.optim.SGD(model.head.parameters(), lr=0.1), device.to(torch.ones(3) * group.rank)
    model.module(batch).sum().backward()
    with pytest.raises(CollectiveError, match=r"first 'head.weight'.* new in the module"):
        device.step(optimizer)
    optimizer.zero_grad()
    model.module(batch).sum().backward()
    device.step(optimizer)
    assert_close(*group.all_gather_object(model.head.weight.detach().cpu()))


@on_eager
def test_a_rank_whose_function_gives_a_weight_no_gradient_steps_with_the_others(device, group):
    class Withholding(torch.autograd.Function):
        @staticmethod
        def forward(ctx, weight):
            return weight.clone()

        @staticmethod
        def backward(ctx, gradient):
            return gradient if group.rank else None

    class Scale(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.zeros(1))

        def forward(self):
            return Withholding.apply(self.weight)

    model = device.data_parallel(device.to(Scale()))
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    for _ in range(3):
        model().sum().backward()
        device.step(optimizer, zero_grad=True)
    assert model.weight.item() == -1.5


@on_eager
def test_the_first_step_refuses_an_edit_in_place_that_differs_between_the_ranks(device, group):
    _, model = pair(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    model(device.to(torch.ones(3) * group.rank)).sum().backward()
    nn.utils.clip_grad_norm_(model.parameters(), 0.1)
    model.head.bias.grad += group.rank * 0.01
    with pytest.raises(CollectiveError, match=r"1 parameters, first 'head.bias', were changed after"):
        optimizer.step()
    model.head.bias.grad.copy_(group.all_reduce(model.head.bias.grad, "mean"))
    optimizer.step()
    assert_close(*group.all_gather_object(model.head.bias.detach().cpu()))


@on_ranks("cpu")
def test_the_pass_after_one_that_raised_names_that_cause(device, group):
    _, model = pair(device)
    with pytest.raises(CollectiveError, match="last backward pass raised"):
        failing_first(model, model.module, torch.ones(3), 0)


@on_eager
@pytest.mark.parametrize("is_alike", [False, True])
def test_the_first_step_refuses_weights_that_were_initialized_again_on_each_rank(device, group, is_alike):
    _, model = pair(device)
    seed = torch.Generator().manual_seed(0 if is_alike else group.rank)
    model.head.weight.data.copy_(torch.randn(1, 3, generator=seed))
    model(device.to(torch.ones(3))).sum().backward()
    before = model.head.weight.detach().cpu().clone()
    refusal = pytest.raises(CollectiveError, match=r"first 'head.weight', were changed after data_parallel")
    with contextlib.nullcontext() if is_alike else refusal:
        device.step(torch.optim.SGD(model.parameters(), lr=0.1))
    assert torch.equal(model.head.weight.detach().cpu(), before) != is_alike


@on_ranks("cpu")
def test_local_sgd_may_take_an_averaged_step_on_weights_that_differ(device, group):
    _, model = pair(device)
    with model.no_sync():
        model(torch.ones(3) * group.rank).sum().backward()
        torch.optim.SGD(model.parameters(), lr=0.1).step()
    model.zero_grad()
    model(torch.ones(3)).sum().backward()
    torch.optim.SGD(model.parameters(), lr=0.1).step()
    assert not torch.equal(*group.all_gather_object(model.head.weight.detach()))

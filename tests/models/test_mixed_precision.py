"""Autocast's weights and operators, and a `GradScaler` that two optimizers share."""

import copy
import math
import pickle

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from support.ranks import PRESETS, XLA_PRESETS, on_ranks


@on_ranks("trn1-xla", quick="cpu", full=PRESETS)
def test_a_pass_without_gradients_does_not_hide_the_next_one_s(device):
    layer, inputs = device.to((nn.Linear(1, 1), torch.ones(1, 1)))
    with device.autocast():
        with torch.no_grad():
            layer(inputs)
        layer(inputs).sum().backward()
    device.mark_step()
    assert layer.weight.grad.item() == 1


@on_ranks("trn1-xla", quick="cpu", full=PRESETS)
@pytest.mark.parametrize("own", ["autocast", "step"])
def test_an_update_inside_the_block_is_seen(device, own):
    """Either call of ours is enough, beside torch's version of the other."""
    layer, inputs, outputs = *device.to((nn.Linear(1, 1, bias=False), torch.ones(1, 1))), []
    nn.init.ones_(layer.weight)
    optimizer = torch.optim.SGD(layer.parameters(), lr=0.25)
    with device.autocast() if own == "autocast" else torch.autocast(device.device_type, torch.bfloat16):
        for _ in range(3):
            outputs.append(layer(inputs).sum())
            outputs[-1].backward()
            device.step(optimizer) if own == "step" else optimizer.step()
            optimizer.zero_grad()
            device.mark_step()
    assert [each.item() for each in outputs] == [1, 0.75, 0.5]


@on_ranks("tpu-v4-xla", full=XLA_PRESETS)
def test_operators_that_need_one_dtype_take_a_mixture_on_xla(device, preset):
    def compute(wide, index, dtype):
        narrow = wide.to(dtype)
        return [
            F.scaled_dot_product_attention(wide, wide, narrow, attn_mask=wide[0], scale=0.5),
            # Without functionalization, torch_xla has no bilinear in any dtype.
            F.bilinear(narrow[0], wide[0], wide) if preset == "tpu-v4-xla" else wide,
            torch.tensordot(wide, narrow),
            wide.index_put((index,), narrow),
            wide[0, 0].scatter_add(0, index, narrow[0, 0]),
        ]

    inputs = torch.arange(8.0).reshape(2, 2, 2) / 8, torch.tensor([1, 0])
    with torch.autocast("xla", torch.bfloat16):
        found = compute(*device.to(inputs), torch.bfloat16)
    device.mark_step()
    assert found[0].dtype == torch.bfloat16
    expected = compute(*inputs, torch.float32)
    torch.testing.assert_close([each.cpu().float() for each in found], expected, atol=0.02, rtol=0.02)


def two_optimizers(device, order, ours, fused):
    """The weights and the scale after each iteration. The scale grows, and each gradient overflows once."""
    weights = [nn.Parameter(torch.zeros(())) for _ in range(2)]
    optimizers = [torch.optim.SGD([weight], lr=1, fused=fused) for weight in weights]
    scaler, history = torch.amp.GradScaler("cpu", init_scale=8, growth_interval=2), []
    for factors in [(math.inf, 1), (1, 1), (1, 1), (1, math.inf), (1, 1), (1, 1), (1, 1)]:
        scaler.scale(sum(weight * factor for weight, factor in zip(weights, factors, strict=True))).backward()
        for optimizer in optimizers if order == "unscale both first" else ():
            scaler.unscale_(optimizer)
        for optimizer in optimizers:
            if order == "unscale each in turn":
                scaler.unscale_(optimizer)
            device.step(optimizer, scaler=scaler, zero_grad=True) if ours else scaler.step(optimizer)
            optimizer.zero_grad()
        if not ours:
            scaler.update()
        history.append([*(weight.item() for weight in weights), scaler.state_dict()])
    return history


@on_ranks(quick="cpu")
@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("order", ["step both", "unscale both first", "unscale each in turn"])
def test_two_optimizers_follow_torch_s_recipe(device, order, fused):
    assert two_optimizers(device, order, True, fused) == two_optimizers(device, order, False, fused)


@on_ranks(quick="cpu")
def test_two_optimizers_with_a_backward_pass_each(device):
    weights = [nn.Parameter(torch.zeros(())) for _ in range(2)]
    optimizers = [torch.optim.SGD([weight], lr=1) for weight in weights]
    scaler = torch.amp.GradScaler("cpu", init_scale=8, growth_interval=1)
    for duplicate in (lambda each: each, copy.deepcopy, lambda each: pickle.loads(pickle.dumps(each))):
        for weight, optimizer in zip(weights, optimizers, strict=True):
            scaler.scale(weight).backward()
            device.step(optimizer, scaler=scaler, zero_grad=True)
        scaler = duplicate(scaler)
    assert [weight.item() for weight in weights] == [-3, -3]

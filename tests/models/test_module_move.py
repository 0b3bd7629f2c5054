"""What `to()` keeps of modules and optimizers, on devices where `Module.to` makes new parameters too."""

import copy
import weakref
from collections import ChainMap

import torch
from torch import nn

from support.ranks import PRESETS, on_ranks

everywhere = on_ranks("gaudi2-lazy", "trn1-xla", "tpu-v4-xla", full=PRESETS)


@everywhere
def test_what_modules_share_stays_shared(device):
    first, second, later = nn.BatchNorm1d(2), nn.BatchNorm1d(2), nn.BatchNorm1d(2)
    weight = second.weight = later.weight = first.weight
    second.running_var = first.running_var
    device.to({"first": first, "second": [second]})
    device.to(later)
    assert first.weight is second.weight is later.weight is weight and weight.device == device.torch_device
    assert first.running_var is second.running_var and first.running_var.device == device.torch_device
    assert weight.tolist() == [1, 1]


@everywhere
def test_a_parameter_keeps_its_hooks_attributes_and_gradient(device):
    layer, accumulated = nn.Linear(2, 1), []
    live_graph, watcher = layer(torch.ones(2)), weakref.ref(layer.weight)
    layer.bias.no_decay, layer.bias.grad = True, torch.tensor([10.0])
    layer.weight.register_hook(lambda gradient: gradient * 3)
    removed = layer.weight.register_hook(lambda gradient: gradient * 0)
    layer.bias.register_post_accumulate_grad_hook(accumulated.append)
    device.to(layer)
    removed.remove()
    layer(device.to(torch.ones(2))).sum().backward()
    device.mark_step()
    assert (layer.weight.grad.tolist(), layer.bias.grad.tolist()) == ([[3, 3]], [11])
    assert layer.bias.no_decay and len(accumulated) == 1 and accumulated[0] is layer.bias
    assert watcher() is layer.weight and live_graph.is_cpu


@everywhere
def test_an_optimizer_that_was_built_and_used_first_goes_on(device):
    def update(model, optimizer, inputs):
        model(inputs).square().sum().backward()
        optimizer.step()
        optimizer.zero_grad()

    torch.manual_seed(0)
    model, inputs = nn.Linear(2, 2), torch.ones(1, 2)
    model.bias.requires_grad_(False)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.1)
    update(model, optimizer, inputs)
    reference = copy.deepcopy((model, optimizer))
    assert device.to((optimizer, model)) == (optimizer, model)
    state = optimizer.state[model.weight]
    assert state["step"].is_cpu and state["exp_avg"].device == device.torch_device and not model.bias.requires_grad
    update(*reference, inputs)
    update(model, optimizer, device.to(inputs))
    device.mark_step()
    torch.testing.assert_close(model.weight.cpu(), reference[0].weight)


@on_ranks("gaudi2-lazy", full=PRESETS)
def test_a_recurrent_layer_trains_the_parameters_that_it_had(device):
    layer = nn.LSTM(2, 2)
    parameters = list(layer.parameters())
    device.to(layer)(device.to(torch.ones(3, 2)))[0].sum().backward()
    device.mark_step()
    assert all(each.grad.device == device.torch_device for each in parameters)


@on_ranks(quick="cpu")
def test_a_collective_leaves_a_chain_map_alone(group):
    data = ChainMap({"first": torch.ones(1)}, {"second": 1})
    assert dict(group.all_reduce(data)) == {"first": 2, "second": 2}
    assert data.maps == [{"first": 1}, {"second": 1}]

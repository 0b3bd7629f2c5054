"""`sync_batchnorm` against one CPU process on the whole batch."""

import copy
import pickle
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from accelerators import ArgumentError
from support.ranks import PRESETS, XLA_PRESETS, on_ranks


class WithActivation(nn.BatchNorm2d):
    """As in timm, it calls the function itself."""

    def forward(self, inputs):
        running = self.running_mean, self.running_var
        return F.batch_norm(inputs, *running, self.weight, self.bias, self.training, self.momentum, self.eps).relu()


# The layer, a sample's shape, and the batch sizes of rank 0 and of the others.
CASES = {
    "plain": (partial(nn.BatchNorm2d, 3), (3, 2, 2), (2, 2)),
    "cumulative": (partial(nn.BatchNorm3d, 3, momentum=None, affine=False), (3, 2, 1, 2), (2, 2)),
    "uneven": (partial(nn.BatchNorm1d, 3), (3,), (1, 5)),
    "empty": (partial(nn.BatchNorm1d, 3), (3, 2), (0, 3)),
    "all empty": (partial(nn.BatchNorm1d, 3), (3, 2), (0, 0)),
    "untracked": (partial(nn.BatchNorm1d, 3, track_running_stats=False), (3,), (3, 3)),
    "torch's": (partial(nn.SyncBatchNorm, 3), (3, 2), (2, 2)),
    "subclass": (partial(WithActivation, 3), (3, 2, 2), (2, 2)),
}


def compare(device, group, case, prepare=lambda layer: layer, offset=1.0, tolerance=1e-4):
    make, shape, (first, others) = CASES[case]
    torch.manual_seed(0)
    layer = make()
    for parameter in layer.parameters():
        nn.init.normal_(parameter)
    reference = nn.BatchNorm1d(3) if case == "torch's" else make()
    reference.load_state_dict(layer.state_dict())
    layer = prepare(device.sync_batchnorm(device.to(layer)))
    sizes = [first] + [others] * (group.world_size - 1)
    for _ in range(2):
        inputs, slope = (torch.randn(sum(sizes), *shape) + offset).requires_grad_(), torch.randn(sum(sizes), *shape)
        outputs = reference(inputs)
        (outputs * slope).sum().backward()
        own = [each.detach().split(sizes)[group.rank] for each in (inputs, slope, outputs, inputs.grad)]
        own_inputs, own_slope = device.to([own[0].clone(), own[1]])
        found = layer(own_inputs.requires_grad_())
        (found * own_slope).sum().backward()
        device.mark_step()
        torch.testing.assert_close([found.cpu(), own_inputs.grad.cpu()], own[2:], atol=tolerance, rtol=tolerance)
    close = partial(torch.testing.assert_close, atol=tolerance, rtol=tolerance, check_device=False)
    close({name: value.cpu() for name, value in layer.state_dict().items()}, dict(reference.state_dict()))
    close(group.all_reduce([each.grad.cpu() for each in layer.parameters()]), [p.grad for p in reference.parameters()])
    if group.rank == 0 and sum(sizes):  # Alone, so a collective would never return.
        close(layer.eval()(device.to(inputs.detach())).cpu(), reference.eval()(inputs))


@on_ranks("gaudi2-lazy", quick="cpu", full=[each for each in PRESETS if each not in XLA_PRESETS])
@pytest.mark.parametrize("case", CASES)
def test_outputs_gradients_and_running_statistics(device, group, case):
    compare(device, group, case)


@on_ranks("trn1-xla", full=XLA_PRESETS)
@pytest.mark.parametrize(
    "case", ["plain", "cumulative", *(pytest.param(each, marks=pytest.mark.full) for each in list(CASES)[2:])]
)
def test_the_same_on_xla(device, group, case):
    compare(device, group, case)


@on_ranks("trn1-xla", full=XLA_PRESETS, world_size=1)
def test_a_lone_rank_on_xla_stores_the_unbiased_variance(device, group):
    compare(device, group, "plain")


@on_ranks("trn1-xla", full=XLA_PRESETS)
def test_a_step_is_one_graph_that_all_ranks_and_steps_share(device, group):
    import torch_xla
    from torch_xla.debug import metrics

    layer, graphs = device.sync_batchnorm(device.to(nn.BatchNorm1d(3, momentum=None))), []
    for _ in range(3):
        inputs = device.to(torch.randn(4, 3) + group.rank).requires_grad_()
        device.mark_step()
        metrics.clear_counters()
        layer(inputs).square().sum().backward()
        assert not [name for name in metrics.counter_names() if name.startswith("aten::")]  # Reads and fallbacks.
        graphs.append(torch_xla._XLAC._get_graph_hash([inputs.grad, layer.running_mean, layer.running_var]))
    device.mark_step()
    assert graphs[1] == graphs[2] and group.all_gather_object(graphs) == [graphs] * group.world_size


@on_ranks("cpu")
def test_a_large_mean_does_not_swamp_the_variance(device, group):
    compare(device, group, "plain", offset=3000.0, tolerance=0.02)


@on_ranks("cpu")
def test_copies_and_compiled_layers_still_synchronize(device, group):
    compare(device, group, "plain", copy.deepcopy)
    compare(device, group, "torch's", lambda layer: pickle.loads(pickle.dumps(layer)))
    compare(device, group, "plain", device.sync_batchnorm)
    compare(device, group, "plain", partial(device.compile, backend="eager"))


@on_ranks("cpu", "gaudi2-lazy", full=PRESETS)
def test_autocast_does_not_round_the_statistics(device, group):
    torch.manual_seed(0)
    inputs, reference = (torch.randn(group.world_size, 64, 3) + 5).bfloat16(), nn.BatchNorm1d(3, momentum=1.0)
    layer = device.sync_batchnorm(device.to(copy.deepcopy(reference)))
    with device.autocast():
        outputs = layer(device.to(inputs[group.rank]))
    device.mark_step()
    expected = reference(inputs.flatten(0, 1).float()).view(inputs.shape)[group.rank]
    torch.testing.assert_close(outputs.cpu(), expected.bfloat16())
    torch.testing.assert_close(layer.running_var.cpu(), reference.running_var)


@on_ranks(quick="cpu")
def test_the_module_keeps_its_objects_and_ddp_takes_it(device):
    model = nn.Sequential(nn.BatchNorm2d(3), nn.SyncBatchNorm(3))
    before = model.state_dict(keep_vars=True)
    assert device.sync_batchnorm(model) is model and type(model[0]) is nn.BatchNorm2d
    after = device.data_parallel(model).module.state_dict(keep_vars=True)
    assert [*after] == [*before] and all(after[name] is before[name] for name in before)


@on_ranks("cpu")
def test_misuse_is_refused(device, group):
    with pytest.raises(ArgumentError, match="takes a module, not a list"):
        device.sync_batchnorm([nn.BatchNorm1d(3)])
    with pytest.raises(ArgumentError, match=r"3 channels, but its input's shape is \[4, 1\]"):
        device.sync_batchnorm(nn.BatchNorm1d(3))(torch.ones(4, 1))
    with group.split(group.rank) as alone, pytest.raises(ArgumentError, match="process group of 1 ranks"):
        device.sync_batchnorm(nn.SyncBatchNorm(3, process_group=alone.process_group))

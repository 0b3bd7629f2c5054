"""One case for each kind of operator that torch_xla gets wrong, against the CPU. `support.sweeps` runs them all."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from accelerators import DTypeError, UnsupportedError
from support.ranks import XLA_PRESETS, on_ranks

on_xla = on_ranks(*XLA_PRESETS, world_size=1)
INF = float("inf")


def running_variance(x):
    mean, variance = x.new_zeros(4), x.new_ones(4)
    return F.batch_norm(x, mean, variance, training=True), variance


def written_through_a_split(x):
    x = x * 1
    x.narrow(1, 0, 4).split([1, 3], 1)[1].detach().zero_()
    return x


def written_through(view):
    def case(x):
        x = x * 1
        view(x).mul_(2)
        return x

    return case


CASES = {
    "fill_diagonal_": lambda x: (x[0, 0].clone().fill_diagonal_(0), x.new_zeros(7, 3).fill_diagonal_(1, wrap=True)),
    "strides are a view": written_through(lambda x: x.as_strided((2, 3, 2), (2, 20, 6), 11)),
    "expand is a view": written_through(lambda x: x.expand(1, *x.shape)),
    "in-place forms": lambda x: (x.sum().cumsum_(0), x.detach().abs().add(2).mvlgamma_(2).exp().polygamma_(1)),
    "unfold is a view": written_through(lambda x: x.unfold(1, 1, 2)),
    "split": lambda x: x.split([1, 2], -1),
    "split is a view": written_through_a_split,
    "unfold": lambda x: x.unfold(1, 2, 1),
    "overlapping strides": lambda x: x.as_strided((3, 4), (2, 1), 1),
    "complex": lambda x: torch.view_as_real(torch.view_as_complex(x.view(-1, 2)) * 2j),
    "spectrogram": lambda x: torch.stft(x.flatten(), 8, window=x.new_ones(8), return_complex=True).abs(),
    "diagonals": lambda x: (x.diagonal(1, 0, 1), x.diag_embed(), x[0, 0].diag()),
    "slice before the start": lambda x: x[:, -100:],
    "squeeze in place": lambda x: x.lgamma().unsqueeze_(0).sum(1),
    "amax of everything": lambda x: (x.amax(), x.amin(), torch.amax(x.detach(), out=x.new_empty(()))),
    "all masked": lambda x: [reduce(x.detach() - INF, 1) for reduce in (torch.amax, torch.logsumexp)],
    "norms": lambda x: (x.norm(-INF), x.norm(INF, 1), x.count_nonzero(1)),
    "no gradient": lambda x: (x.std(1), F.selu(x), torch.cross(x, x.flip(0), dim=3)),
    "fallback with a number": lambda x: x.copysign(-1.0),
    "long index": lambda x: x.scatter(1, x.new_ones(2, 9, 3, 3, dtype=torch.long), 5),
    "elu": lambda x: F.elu(x),
    "pixel shuffle": lambda x: (F.pixel_shuffle(x, 2), F.pixel_unshuffle(x.view(2, 1, 6, 6), 3)),
    "interpolate": lambda x: [F.interpolate(x, scale_factor=1.7, mode=mode) for mode in ("nearest", "bilinear")],
    "pool with a divisor": lambda x: F.avg_pool2d(x, 2, divisor_override=3),
    "running variance": running_variance,
    "frozen batch norm": lambda x: F.batch_norm(x, x.new_ones(4), x.new_ones(4) * 2, x[0, :, 0, 0], x[1, :, 0, 0]),
    "one sample's loss": lambda x: F.cross_entropy(x.flatten(), x.new_ones((), dtype=torch.long)),
    "dim of a scalar": lambda x: x.sum().softmax(0) + x.sum().mean(-1),
    "batched svd": lambda x: torch.linalg.svdvals(x),
    "cast": lambda x: ((x.argmax(1).int() + x.argmax()).long(), x),
    "topk": lambda x: (*x.topk(2, 1), *x.topk(2, largest=False), *x.flatten().topk(40), *x.kthvalue(2)),
    "sort": lambda x: (*x.sort(1, descending=True), (x > 0).int().flatten().argsort(stable=True)),
}


def evaluate(name, x):
    results = torch.utils._pytree.tree_leaves(CASES[name](x))
    if ends := [each for each in results if each.requires_grad]:
        results += torch.autograd.grad(sum(each.sin().sum() for each in ends), x)
    return results


def image():
    return torch.randn(2, 4, 3, 3, generator=torch.Generator().manual_seed(0))


@on_xla
@pytest.mark.parametrize("name", CASES)
def test_values_and_gradients_are_the_cpus(device, name):
    found = evaluate(name, device.to(image()).requires_grad_())
    device.mark_step()
    assert_close([each.cpu() for each in found], evaluate(name, image().requires_grad_()), atol=1e-3, rtol=1e-3)


@on_xla
def test_a_model_runs_in_inference_mode(device):
    layer = torch.nn.Linear(3, 2)
    expected = layer(image()).detach()
    found = torch.inference_mode()(device.to(layer))(device.to(image()))
    assert torch.is_grad_enabled() and not found.requires_grad
    assert_close(found.cpu(), expected)


@on_ranks("trn1-xla", world_size=1)
def test_a_write_that_cannot_reach_its_tensor_is_refused(device):
    x = device.to(image())
    assert_close(torch.view_as_real(torch.complex(x, x)).square().sum(-1).cpu(), 2 * image().square())
    both = torch.complex(x, x)
    both.real.mul_(2)
    with pytest.raises(UnsupportedError, match="wrote in place to the result of view_as_real"):
        both.cpu()
    parameter = torch.nn.Parameter(both)
    parameter.abs().sum().backward()
    with pytest.raises(UnsupportedError, match="Keep a complex parameter as a real one"):
        device.step(torch.optim.Adam([parameter]))


@on_xla
def test_a_dtype_that_torch_xla_lacks_is_refused(device):
    with pytest.raises(DTypeError, match="Use complex64"):
        device.to(image()).to(torch.complex32)


@on_ranks("trn1-xla", world_size=1)
def test_neurons_routing_needs_no_sort_and_no_read(device):
    import torch_xla
    from torch_xla.debug import metrics

    scores = device.to(torch.tensor([[-INF, 2, -INF, 2, -INF]]))
    metrics.clear_all()
    found = [scores.topk(4).indices, scores.argsort(descending=True)]
    assert " sort(" not in torch_xla._XLAC._get_xla_tensors_hlo(found) and metrics.metric_data("ExecuteTime") is None
    assert [each.tolist() for each in found] == [[[1, 3, 0, 2]], [[1, 3, 0, 2, 4]]]


@on_xla
def test_torchs_own_seed_reaches_the_device(device):
    def draw(seed):
        torch.manual_seed(seed)
        return torch.rand(4, device=device.torch_device).tolist()

    assert draw(1) == draw(1) != draw(2) != draw(-1)

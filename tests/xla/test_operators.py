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


def big(x):
    return torch.tensor([123456789, -16777217, -7, 7], device=x.device)


def long_sums(ones):
    return F.adaptive_avg_pool2d(ones, 1), F.avg_pool2d(ones, 32), ones.flatten().cumsum(0)[-1]


def swapped_data(x):
    parameter, average = torch.nn.Parameter(x.detach().clone()), x.detach() * 2
    old, parameter.data = parameter.data, average
    average.add_(1)
    meanwhile, parameter.data = parameter.detach().clone(), old
    return meanwhile, parameter.detach()


CASES = {
    "fill_diagonal_": lambda x: (x[0, 0].clone().fill_diagonal_(0), x.new_zeros(7, 3).fill_diagonal_(1, wrap=True)),
    "strides are a view": written_through(lambda x: x.as_strided((2, 3, 2), (2, 20, 6), 11)),
    "integer division": lambda x: [(big(x) // 10, big(x) // -big(x).flip(0).clamp(1, 7), big(x) >> 1, big(x) >> 63)],
    "division by a power": lambda x: (big(x) >> big(x).clamp(0, 3), big(x) // 10 ** big(x).clamp(1, 3) // 2),
    "division with numbers": lambda x: (100 // big(x), x.detach() // 0.3, big(x).clamp(-9, 9) // 2.5),
    "functions of integers": lambda x: (big(x).clamp(2, 5).mvlgamma(2), big(x).logsumexp(0), (x > 0).isnan()),
    "cumsum of a mask": lambda x: ((x > 0).cumsum(1) - 1, x.new_full((3,), 200, dtype=torch.uint8).cumsum(0)),
    "clamp of integers": lambda x: x.long().clamp(min=0.5),
    "bfloat16 sums": lambda x: [each.float() for each in long_sums(x.new_ones(1, 1, 32, 32, dtype=torch.bfloat16))],
    "large mean": lambda x: F.layer_norm(x.detach().round() + 4096, (3, 3)),
    "relu6 at its bounds": lambda x: F.relu6(x * 0),
    "max_pool": lambda x: F.max_pool2d(x, 2, 1),
    "penalty through max_pool": lambda x: torch.autograd.grad(F.max_pool2d(x, 2).sin().sum(), x, create_graph=True),
    "swapped data": swapped_data,
    "contiguous is a copy": written_through(lambda x: x[:, :2].contiguous()),
    "contiguous is a view": written_through(lambda x: x[1].contiguous().flatten()),
    "reshape twice": lambda x: torch.reshape(x.transpose(1, 2), (6, -1)).flatten(),
    "reshape is a copy": written_through(lambda x: x.transpose(1, 2).reshape(-1)),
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


@on_xla
@pytest.mark.parametrize("read", ["item", "tolist"])
def test_reads_of_graphs_that_differ_only_in_their_wiring_give_their_own_values(device, read):
    def shares(rows):
        total = sum(row.square().sum() * (index + 2) for index, row in enumerate(rows))
        return [getattr((row / total).sum(), read)() for row in rows]

    rows = list(image().view(3, -1))
    assert shares([device.to(row) for row in rows]) == pytest.approx(shares(rows), rel=1e-4)


@on_xla
def test_views_stay_views_across_marks(device):
    def run(x, mark):
        row, turned, (first, _), assigned = x[1], x.transpose(0, 1), x.unbind(), x[0, 0]
        assigned.data = x[1, 1].clone()
        for _ in range(2):
            mark()
            row.add_(1), x.mul_(2), turned[0].neg_()
            mark()
            first[1:].sub_(3)
        return [each.cpu() for each in (x, row, turned, first, assigned)]

    assert_close(run(device.to(image()), device.mark_step), run(image(), lambda: None))


@on_xla
def test_a_module_keeps_its_ties_and_its_optimizer_on_a_trip_to_the_host(device):
    net = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.Linear(3, 3))
    net[1].weight = net[0].weight
    optimizer, before = torch.optim.SGD(net.parameters(), lr=1), net[1].bias.detach().clone()
    net.to(device.torch_device).cpu().to(device.torch_device)
    net(device.to(torch.ones(3))).sum().backward()
    device.step(optimizer)
    assert net[1].weight is net[0].weight
    assert_close(net[1].bias.detach().cpu(), before - 1)


@on_xla
@pytest.mark.parametrize("kind", ["GRU", "LSTM"])
def test_a_recurrent_layer_takes_packed_sequences_and_runs_on_the_host_too(device, kind):
    def last(layer, rows):
        return layer(torch.nn.utils.rnn.pack_padded_sequence(rows, [3, 2, 2]))[0].data.detach().cpu()

    layer, rows = getattr(torch.nn, kind)(3, 2), image()[0, :3]
    layer(rows)
    expected = last(layer, rows)
    assert_close(last(device.to(layer), device.to(rows)), expected)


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

"""One contract for both engines and a world of one: a sharded model gives the numbers of the plain module."""

import copy
import gc
import io
import math
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from accelerators import AcceleratorError, ArgumentError, UnsupportedError, unwrap
from support.ranks import XLA_PRESETS, jobs, on_ranks

EVERYWHERE = ("gaudi3-eager", "trn2-native", *XLA_PRESETS)
on_all = on_ranks(quick="cpu", full=EVERYWHERE)
on_both_engines = on_ranks("tpu-v4-xla", quick="cpu", full=EVERYWHERE)
TOKENS = torch.randint(7, (2, 12, 2), generator=torch.Generator().manual_seed(1))


class Net(nn.Module):
    """No number of rows divides by two."""

    def __init__(self, run=None, **embedding):
        super().__init__()
        self.run = run or Net.logits
        self.embed, self.head = nn.Embedding(7, 3, **embedding), nn.Linear(3, 7)
        self.layers = nn.ModuleList(nn.Linear(3, 3) for _ in range(2))
        self.scale = nn.Parameter(torch.tensor(1.5))

    def features(self, tokens):
        return self.layers[1](self.layers[0](self.embed(tokens)).tanh())

    def logits(self, tokens):
        return self.scale * self.head(self.features(tokens))

    def forward(self, tokens):
        return self.run(self, tokens)


def pair(device, build=Net, **options):
    torch.manual_seed(0)
    plain = build()
    torch.manual_seed(0)
    return plain, device.shard(build(), **options)


def assert_same(device, group, model, plain, tolerance=1e-5):
    state = group.broadcast_object(device.full_state_dict(model))
    torch.testing.assert_close(state, dict(plain.state_dict()), atol=tolerance, rtol=0)


def one_loss(net, tokens):
    net(tokens).square().mean().backward()


def sgd(parameters):
    return torch.optim.SGD(parameters, lr=0.1)


def train_alike(device, group, plain, model, passes=one_loss, optimizer=sgd, tolerance=1e-5):
    """`passes(net, tokens)` runs the forward and backward passes of one step."""
    start = copy.deepcopy(plain.state_dict())
    theirs, ours = optimizer(plain.parameters()), optimizer(model.parameters())
    for tokens in TOKENS:
        passes(plain, tokens)
        theirs.step()
        theirs.zero_grad()
        passes(unwrap(model), device.to(tokens.chunk(group.world_size)[group.rank]))
        device.step(ours, zero_grad=True)
    assert max((value - start[key]).abs().max() for key, value in plain.state_dict().items()) > 5 * tolerance
    assert_same(device, group, model, plain, tolerance)


def changes_outputs_in_place(net, tokens):
    x = net.layers[0](net.embed(tokens)).relu_()
    out = net.layers[1](x)
    out += x
    return net.head(out).div_(2)


def keeps_a_penalty(net, tokens):
    net.penalty = net.head.weight.square().sum()
    return torch.distributions.Normal(net.logits(tokens), 1.0, validate_args=False)


def reads_a_blocks_weight(net, tokens):
    return net.features(tokens) @ net.layers[0].weight.T + net.layers[1].bias


def clamps_its_weight(net, tokens):
    net.head.weight.data.clamp_(-0.2, 0.2)
    return net.logits(tokens)


def checkpoints(reentrant):
    def run(net, tokens):
        x = checkpoint(net.layers[0], net.embed(tokens), use_reentrant=reentrant)
        return checkpoint(lambda x: net.head(net.layers[1](x)) + net.head.bias, x, use_reentrant=reentrant)

    return run


def two_backward_passes(net, tokens):
    out = net(tokens)
    out.square().mean().backward(retain_graph=True)
    (out - 1).abs().mean().backward()


def gradient_penalty(net, tokens):
    x = net.embed(tokens).detach().requires_grad_()
    out = net.head(net.layers[0](x).tanh())
    (slope,) = torch.autograd.grad(out.sum(), x, create_graph=True)
    (out.mean() + slope.square().mean()).backward()


class Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return x @ weight.t()

    @staticmethod
    def backward(ctx, gradient):
        x, weight = ctx.saved_tensors
        return gradient @ weight, gradient.t() @ x


def hand_written_norms(net, tokens):
    one_loss(net, tokens)
    gradients = [each.grad for each in net.parameters()]
    norms = [
        sum(each.norm().item() ** 2 for each in gradients) ** 0.5,
        sum(each.data.pow(2).sum().item() for each in gradients) ** 0.5,
        torch.cat([each.flatten() for each in gradients]).norm().item(),
        max(each.abs().max().item() for each in gradients),
        sum((each + 1).sum().item() for each in gradients) / 50,
    ]
    for each in gradients:
        each.div_(sum(norms))


def clipped(order):
    def passes(net, tokens):
        one_loss(net, tokens)
        nn.utils.clip_grad_norm_(net.parameters(), 0.3, order)

    return passes


def edits_weights(net, tokens):
    with torch.no_grad():
        net.embed.weight[2] = 0.5
        net.head.weight.data[4].zero_()
        net.head.bias.view(7, 1).mul_(2)
        nn.init.eye_(net.layers[0].weight)
        net.layers[1].weight.data = net.layers[1].weight.data.t() * 0.5
    one_loss(net, tokens)


def parametrized():
    net = Net()
    nn.utils.parametrizations.weight_norm(net.layers[0])
    nn.utils.parametrizations.spectral_norm(net.head)
    return net


def recurrent():
    net = Net(lambda net, tokens: net.head(net.layers[0](net.embed(tokens))[0]))
    net.layers = nn.ModuleList([nn.LSTM(3, 3, batch_first=True)])
    return net


def input_jacobians(net, tokens):
    jacobian = torch.func.jacrev(lambda x: net.head(net.layers[0](x).tanh()))
    torch.func.vmap(jacobian)(net.embed(tokens).flatten(0, 1)).square().mean().backward()


def loss_of(function):
    return lambda net, tokens: function(net, tokens).square().mean().backward()


HABITS = {
    "outputs changed in place": (lambda: Net(changes_outputs_in_place), one_loss),
    "hidden output and a penalty": (
        lambda: Net(keeps_a_penalty),
        lambda net, tokens: (net(tokens).loc.square().mean() + net.penalty).backward(),
    ),
    "two backward passes": (Net, two_backward_passes),
    "a weight read outside": (Net, loss_of(lambda net, tokens: F.linear(net.features(tokens), net.head.weight))),
    "hand-written norms": (Net, hand_written_norms),
    "weights edited": (Net, edits_weights),
    "a method": (Net, loss_of(Net.logits)),
    "a block's weight read by the root": (lambda: Net(reads_a_blocks_weight), one_loss),
    "a penalty on all weights": (
        Net,
        lambda net, tokens: (net(tokens).mean() + sum(each.square().sum() for each in net.parameters())).backward(),
    ),
    "a custom function": (Net, loss_of(lambda net, x: Product.apply(net.features(x).flatten(0, 1), net.head.weight))),
    "gradient penalty": (Net, gradient_penalty),
    "torch.func": (Net, input_jacobians),
    "max_norm": (lambda: Net(max_norm=1.0), one_loss),
    "a weight clamped in forward": (lambda: Net(clamps_its_weight), one_loss),
    "parametrizations": (parametrized, one_loss),
    "a recurrent layer": (recurrent, one_loss),
    "checkpoint": (lambda: Net(checkpoints(False)), one_loss),
    "reentrant checkpoint": (lambda: Net(checkpoints(True)), one_loss),
    "torch's clipping": (Net, clipped(2)),
    "torch's clipping by the maximum": (Net, clipped(math.inf)),
}
FIRST = list(HABITS)[:5]


@on_both_engines
@pytest.mark.parametrize("name", FIRST)
def test_common_habits(device, group, name):
    build, passes = HABITS[name]
    train_alike(device, group, *pair(device, build), passes)


@on_all
@pytest.mark.parametrize("name", [name for name in HABITS if name not in FIRST])
def test_other_habits(device, group, name):
    build, passes = HABITS[name]
    train_alike(device, group, *pair(device, build), passes)


@on_ranks(full=("cpu", *XLA_PRESETS), world_size=4)
@pytest.mark.parametrize("options", [{"replicas": 2}, {"recompute": True}], ids=str)
@pytest.mark.parametrize("name", HABITS)
def test_habits_on_four_ranks(device, group, name, options):
    build, passes = HABITS[name]
    train_alike(device, group, *pair(device, build, **options), passes)


@on_all
@pytest.mark.parametrize("name", ["AdamW", "Adagrad", "RMSprop", "Adafactor", "Muon", "foreach", "fused"])
def test_optimizers(device, group, name):
    if name == "fused" and device.device_type != "cpu":
        pytest.skip("torch fuses for a few device types only")

    def optimizer(parameters):
        if name in ("foreach", "fused"):
            return torch.optim.AdamW(parameters, lr=0.02, eps=1e-3, **{name: True})
        matrices = [each for each in parameters if each.dim() == 2 or name != "Muon"]
        return getattr(torch.optim, name)(matrices, lr=0.02)

    # Muon computes in bfloat16, which XLA rounds less often than the CPU.
    tolerance = 1e-4 if name != "Muon" else 5e-3 if device.device_type == "xla" else 1e-3
    train_alike(device, group, *pair(device), optimizer=optimizer, tolerance=tolerance)


@on_both_engines
def test_a_moving_average_in_a_deep_copy(device, group):
    plain, model = pair(device)
    averages = copy.deepcopy(plain), copy.deepcopy(model)
    train_alike(device, group, plain, model)
    for average, source in zip(averages, (plain, model), strict=True):
        for kept, new in zip(average.parameters(), source.parameters(), strict=True):
            kept.data.mul_(0.9).add_(new.data, alpha=0.1)
            kept.data = kept.data * 0.5 + new.data * 0.5
            with torch.no_grad():
                kept.lerp_(new, 0.25)
    train_alike(device, group, *averages)
    assert_same(device, group, model, plain)


@on_both_engines
@pytest.mark.parametrize("assign", [False, pytest.param(True, marks=pytest.mark.full)])
def test_loading_whole_weights_and_a_kept_state(device, group, assign):
    _, model = pair(device)
    other = Net()
    model.module.load_state_dict(
        device.to(copy.deepcopy(other.state_dict())) if assign else other.state_dict(), assign=assign
    )
    best, expected = copy.deepcopy(model.state_dict()), copy.deepcopy(other)
    train_alike(device, group, other, model)
    model.load_state_dict(best)
    assert_same(device, group, model, expected)


@on_all
def test_a_layer_that_is_added_later_is_kept_equal(device, group):
    plain, model = pair(device)
    for seed, net in ((0, plain), (group.rank, model.module)):
        torch.manual_seed(seed)
        net.head = nn.Linear(3, 5)
    device.to(model.module.head)
    train_alike(device, group, plain, model.to(device.torch_device))


@on_both_engines
def test_buffers_are_equal_after_training(device, group):
    model = device.shard(nn.Sequential(nn.Linear(2, 3), nn.BatchNorm1d(3)))
    model(device.to(TOKENS[0].float() + 3 * group.rank)).sum().backward()
    device.mark_step()
    first, *others = group.all_gather_object(model.module[1].running_mean.cpu())
    assert first.any() and all(torch.equal(first, other) for other in others)


@on_all
def test_recomputing_updates_buffers_once(device, group):
    def build():
        net = Net()
        net.layers[0] = nn.Sequential(nn.utils.parametrizations.spectral_norm(net.layers[0]))
        return net

    train_alike(device, group, *pair(device, build, recompute=True))


class Penalized(nn.Linear):
    def forward(self, x):
        self.penalty = (out := super().forward(x)).square().mean()
        return out


@on_ranks("trn1-xla", quick="cpu", full=EVERYWHERE)
def test_a_recomputed_block_may_keep_a_penalty_and_be_differentiated_twice(device, group):
    def build():
        net = Net()
        net.layers[0] = Penalized(3, 3)
        return net

    def passes(net, tokens):
        (net(tokens).mean() + net.layers[0].penalty).backward()
        gradient_penalty(net, tokens)

    train_alike(device, group, *pair(device, build, recompute=True), passes)


@on_both_engines
def test_random_initialisation_gives_rank_zeros_draw(device, group):
    _, model = pair(device)
    device.manual_seed(group.rank)
    expected = group.broadcast(nn.init.normal_(device.to(torch.empty(7, 3))))
    device.mark_step()
    device.manual_seed(group.rank)
    nn.init.normal_(model.module.embed.weight)
    torch.testing.assert_close(model.module.embed.weight.full_tensor().cpu(), expected.cpu())


def check_master_weights(device, group, dtype, thawed):
    net = nn.Sequential(nn.Linear(3, 3, bias=False)).bfloat16().requires_grad_(not thawed)
    nn.init.ones_(net[0].weight)
    model = device.shard(net, dtype=dtype).requires_grad_()
    optimizer, ones = torch.optim.AdamW(model.parameters(), lr=1e-4, weight_decay=0), torch.ones(1, 3).bfloat16()
    for _ in range(2):
        out = model(device.to(ones))
        assert out.dtype is F.linear(out, net[0].weight).dtype is torch.bfloat16
        out.sum().backward()
        device.step(optimizer, zero_grad=True)
    weight = group.broadcast_object(device.full_state_dict(model))["0.weight"]
    torch.testing.assert_close(weight, torch.full((3, 3), 0.9998), atol=1e-6, rtol=0)
    return model


@on_both_engines
@pytest.mark.parametrize(("dtype", "thawed"), [(None, False), (None, True)])
def test_a_bfloat16_module_learns(device, group, dtype, thawed):
    check_master_weights(device, group, dtype, thawed)


@on_ranks(quick="cpu", world_size=1)
@pytest.mark.parametrize(("dtype", "thawed"), [(None, False), (None, True), (torch.bfloat16, False)])
def test_a_bfloat16_module_learns_on_one_rank_and_can_be_copied(device, group, dtype, thawed):
    model, stream, ones = check_master_weights(device, group, dtype, thawed), io.BytesIO(), torch.ones(3).bfloat16()
    torch.save(model, stream)
    stream.seek(0)
    for clone in (copy.deepcopy(model), torch.load(stream, weights_only=False)):
        clone(ones).sum().backward()
        assert clone.module[0].weight.grad.tolist() == [[1] * 3] * 3
        assert model.module[0].weight.grad is None


class Timed(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain, self.layers = nn.Parameter(torch.ones(3)), nn.ModuleList([nn.Linear(3, 3)])
        self.register_buffer("table", torch.tensor([257.0]))

    def forward(self, x, time):
        return self.layers[0](F.layer_norm(x, (3,), self.gain)) @ x.T, time + self.table, self.gain.dtype


def check_inputs_are_not_rounded(device):
    plain, model = pair(device, Timed, dtype=torch.bfloat16)
    x, time = torch.tensor([[0.1, 0.5, -1.0]]), torch.tensor([997.0])
    out, total, used = model(*device.to((x, time)))
    assert (out.dtype, total.item(), used) == (torch.bfloat16, 1254, torch.bfloat16)
    torch.testing.assert_close(out.float().cpu(), plain(x, time)[0], atol=0.02, rtol=0)


@on_both_engines
def test_dtype_rounds_no_input_or_buffer(device, group):
    check_inputs_are_not_rounded(device)


@on_ranks(quick="cpu", world_size=1)
def test_dtype_rounds_no_input_or_buffer_on_one_rank(device):
    check_inputs_are_not_rounded(device)


@on_all
def test_parametrizations_in_bfloat16(device, group):
    plain, model = pair(device, parametrized, dtype=torch.bfloat16)
    out = model(device.to(TOKENS[0]))
    assert out.dtype is torch.bfloat16
    torch.testing.assert_close(out.float().cpu(), plain(TOKENS[0]), atol=0.05, rtol=0)


@on_all
def test_a_ranks_own_gradient_can_be_dropped_before_the_reduction(device, group):
    from accelerators.distributed.fsdp.exchange import before_reduction

    model, keep = device.shard(nn.Linear(1, 2, bias=False)), device.to(torch.tensor(group.rank == 0))
    with before_reduction(lambda gradient: torch.where(keep, gradient, 0)):
        model(device.to(torch.tensor([math.nan if group.rank else 6.0]))).sum().backward()
    assert model.module.weight.grad.tolist() == [[6 / group.world_size]] * 2


@on_both_engines
def test_what_is_refused_names_the_parameter(device, group):
    _, model = pair(device)
    with pytest.raises(UnsupportedError, match=r"embed.weight is sharded.*full_state_dict"):
        torch.save(model.state_dict(), io.BytesIO())
    with pytest.raises(UnsupportedError, match=r"embed.weight is sharded, so its shape cannot change"):
        model.module.embed.weight.data = device.to(torch.zeros(9, 3))
    with pytest.raises(UnsupportedError, match=r"create_graph=True .* head.weight.*data_parallel"):
        out = model.module.head(device.to(torch.ones(3)))
        torch.autograd.grad(out.sum(), model.module.head.weight, create_graph=True)
    train_alike(device, group, pair(device)[0], model)


@on_ranks(quick="cpu")
def test_a_save_on_rank_zero_alone_is_refused_on_all(device, group):
    state = pair(device)[1].state_dict()
    with pytest.raises(AcceleratorError, match=r"embed.weight is sharded.*full_state_dict"):
        if group.rank == 0:
            torch.save(state, io.BytesIO())
        group.barrier()
    assert group.all_reduce(1) == 2


@on_all
def test_changes_between_the_passes_raise_as_in_torch(device, group):
    _, model = pair(device)
    loss = model(device.to(TOKENS[0])).sum()
    with torch.no_grad():
        model.module.layers[1].weight.mul_(2)
    with pytest.raises(RuntimeError, match=r"modified by an inplace operation: the parameter layers.1.weight"):
        loss.backward()
    net = device.shard(nn.Sequential(nn.Linear(2, 2), nn.Sigmoid(), nn.ReLU(inplace=True)))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        net(device.to(torch.ones(2))).sum().backward()


@on_ranks(quick="cpu")
@pytest.mark.parametrize("recompute", [False, True])
def test_gathered_blocks_are_freed_and_prefetched(device, group, monkeypatch, recompute):
    from accelerators.distributed.fsdp.dtensors import MeshExchange

    events, storages, most = [], [], []

    def watch(method, letter):
        real = getattr(MeshExchange, method)

        def start(self, shardings, *args):
            events.append(f"{letter}{shardings[0].name[0]}")
            wait = real(self, shardings, *args)

            def waited():
                events.append(f"{letter.upper()}{shardings[0].name[0]}")
                results = wait()
                if letter == "g":
                    storages.append(weakref.ref(results[0].untyped_storage()))
                    most.append(sum(each() is not None for each in storages))
                return results

            return waited

        monkeypatch.setattr(MeshExchange, method, start)

    model = device.shard(nn.Sequential(*(nn.Linear(4, 4) for _ in range(3))), recompute=recompute)
    watch("start_gather", "g")
    watch("start_reduce", "r")
    gc.disable()
    try:
        for _ in range(2):
            events.clear()
            loss = model(torch.ones(2, 4, requires_grad=True)).sum()
            assert not any(each() for each in storages)
            loss.backward()
            assert not any(each() for each in storages)
    finally:
        gc.enable()
    assert max(most) == 1
    # Small letters start a collective, and capitals wait for it. The next block's is always under way.
    assert " ".join(events) == "g0 g1 G0 g2 G1 G2 g2 g1 G2 r2 g0 G1 r1 R2 G0 r0 R1 R0", events


def limit(gradient):
    return gradient.clamp(-0.05, 0.05)


def without_odd_rows(gradient):
    return gradient * (torch.arange(7) % 2 == 0)[:, None].to(gradient.device)


def halve(parameter):
    parameter.grad.mul_(0.5)


def hooked(net):
    net.head.weight.register_hook(without_odd_rows)
    net.head.weight.register_hook(limit)
    net.embed.weight.register_post_accumulate_grad_hook(halve)
    return net


@on_both_engines
@pytest.mark.parametrize("when", ["before", "after"])
def test_gradient_hooks_see_the_whole_mean_gradient(device, group, when):
    plain, model = pair(device, lambda: hooked(Net()) if when == "before" else Net())
    if when == "after":
        hooked(plain), hooked(model.module)
    train_alike(device, group, plain, model)
    one_loss(model.module, device.to(TOKENS[0]))
    assert type(model.module.head.weight.grad) is type(model.module.head.bias.grad)


@on_ranks("cpu")
def test_a_hook_from_before_shard_is_removed_by_its_handle_or_refused_if_it_holds_a_parameter(device, group):
    net = Net()
    weight = net.head.weight
    handle = weight.register_hook(lambda gradient: gradient + weight)
    with pytest.raises(ArgumentError, match=r"holds the parameter head\.weight"):
        device.shard(net)
    handle.remove()
    handle = weight.register_hook(lambda gradient: gradient * assigned_later)
    model, assigned_later = device.shard(net), 0
    one_loss(model, TOKENS[0])
    assert net.head.weight.grad.norm() == 0
    handle.remove()
    one_loss(model, TOKENS[0])
    assert net.head.weight.grad.norm() > 0


def averaged(device, group, foreach):
    model, average = (device.shard(nn.Linear(3, 3).bfloat16().requires_grad_(trains)) for trains in (True, False))
    kept, new = average.module.weight, model.module.weight
    with torch.no_grad():
        kept.fill_(1), new.fill_(3)
        torch._foreach_lerp_([kept], [new], 0.5) if foreach else kept.lerp_(new, 0.5)
    return kept.tolist()


@pytest.mark.parametrize("job", [*jobs("cpu", full=EVERYWHERE), *jobs("cpu", world_size=1)], ids=repr)
@pytest.mark.parametrize("foreach", [False, True])
def test_a_frozen_average_in_bfloat16_follows_float32_master_weights(job, foreach):
    assert job.run(averaged, foreach=foreach)[0] == [[2] * 3] * 3


@on_ranks("cpu")
def test_an_optimizer_may_call_a_kernel_that_writes_through_pointers(device, group):
    def descend(weight, gradient):
        weight.detach().numpy()[...] -= 0.1 * gradient.numpy()

    class Custom(torch.optim.SGD):
        @torch.no_grad()
        def step(self):
            for parameter in self.param_groups[0]["params"]:
                torch.ops.stranger.descend(parameter, parameter.grad)

    library = torch.library.Library("stranger", "FRAGMENT")
    library.define("descend(Tensor(a!) weight, Tensor gradient) -> ()")
    library.impl("descend", descend, "CPU")
    train_alike(device, group, *pair(device), optimizer=Custom)


def with_a_list_of_weights():
    net = Net(lambda net, tokens: net.logits(tokens) + sum(each.square().mean() for each in net.decayed))
    net.decayed = [net.head.weight, net.embed.weight]
    return net


def with_signs_for_a_moment(net, tokens):
    weight = net.head.weight
    old, weight.data = weight.data, weight.data.sign()
    logits = net.logits(tokens)
    weight.data = old
    return logits


def counting_calls_on_a_weight(net, tokens):
    net.head.weight.calls = getattr(net.head.weight, "calls", 0) + 1
    return net.logits(tokens) / net.head.weight.calls


@on_both_engines
@pytest.mark.parametrize("habit", ["list", "data", "attribute"])
def test_a_parameter_is_the_same_object_to_the_program(device, group, habit):
    runs = {"data": with_signs_for_a_moment, "attribute": counting_calls_on_a_weight}
    train_alike(device, group, *pair(device, with_a_list_of_weights if habit == "list" else lambda: Net(runs[habit])))


@on_ranks("cpu")
def test_a_reference_from_before_shard_cannot_be_trained_or_frozen(device, group):
    net = Net()
    weight = net.head.weight
    device.shard(net)
    for use in (lambda: weight.sum().backward(), lambda: weight.requires_grad_(False)):
        with pytest.raises(ArgumentError, match=r"reference to head\.weight from before shard"):
            use()

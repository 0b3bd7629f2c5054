"""Modules that are harder to shard than a stack of equal layers, and what sharding saves."""

import copy
import gc
from contextlib import nullcontext

import pytest
import torch
from torch import nn

from accelerators import ArgumentError, CollectiveError
from accelerators.distributed.fsdp.units import find_blocks, make_units
from support import sharding
from support.processes import REPOSITORY
from support.ranks import on_ranks

on_eager = on_ranks("gaudi3-eager", quick="cpu", full=("trn2-native", "tpu-v6e-native"))


def seeded(build):
    torch.default_generator.manual_seed(0)
    return build()


def rows_of(rank, step=0):
    return torch.randn(3, 4, generator=torch.Generator().manual_seed(10 * step + rank))


def assert_trains_alike(device, group, module, loss, *, each_step=lambda module, step: None, closure=False, **options):
    """`loss(model, rows, rank, step)` is one rank's. The reference takes the mean of all."""
    reference = copy.deepcopy(module)
    model = device.shard(module, **options)
    ours, theirs = (
        torch.optim.AdamW(each.parameters(), 0.05, eps=1e-3, weight_decay=0.5) for each in (model, reference)
    )
    for step in range(3):
        for each in (module, reference):
            each_step(each, step)
        for rank in range(group.world_size):
            (loss(reference, rows_of(rank, step), rank, step) / group.world_size).backward()
        expected = nn.utils.clip_grad_norm_(reference.parameters(), 0.5)
        theirs.step()

        def backward(step=step, expected=expected):
            loss(model, device.to(rows_of(group.rank, step)), group.rank, step).backward()
            torch.testing.assert_close(device.clip_grad_norm(model, 0.5).cpu(), expected)

        device.step(ours, backward if closure else backward())
        ours.zero_grad()
        theirs.zero_grad()
    sharding.assert_same_state(sharding.whole_state(device, group, model), reference, 1e-5)


def squares(model, rows, rank, step):
    return model(rows).square().mean()


def layers():
    return nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 3))


class Odd(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = layers()
        self.layers[2].weight = self.layers[0].weight
        self.scale = nn.Parameter(torch.tensor(2.0))
        self.codes = nn.Parameter(torch.tensor([1, 2, 3], dtype=torch.int32), requires_grad=False)
        self.register_buffer("offset", torch.arange(3.0))

    def forward(self, rows):
        return self.layers(rows) * self.scale * self.codes + self.offset


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.experts = nn.ModuleList(nn.Linear(4, 4) for _ in range(6))

    def forward(self, rows, choice):
        return self.experts[choice](rows)


@on_eager
@pytest.mark.parametrize("recompute", [False, True])
def test_scalars_integers_and_weights_tied_between_blocks(device, group, recompute):
    assert_trains_alike(device, group, seeded(Odd), squares, recompute=recompute)


@on_eager
def test_a_parameter_that_is_thawed_later(device, group):
    def thaw(module, step):
        module[0].requires_grad_(step > 0)

    assert_trains_alike(device, group, seeded(layers), squares, each_step=thaw)


@on_eager
def test_two_forward_passes_before_one_backward(device, group):
    assert_trains_alike(device, group, seeded(layers), lambda model, rows, *_: (model(rows) * model(-rows)).mean())


@on_eager
@pytest.mark.parametrize("closure", [False, True])
def test_ranks_that_use_different_parameters(device, group, closure):
    def loss(model, rows, rank, step):
        return model(rows, (rank + step) % 5).square().mean()

    assert_trains_alike(device, group, seeded(Experts), loss, closure=closure, blocks=Experts)


@on_ranks(quick="cpu")
def test_ranks_that_run_different_blocks_are_told_before_the_update(device, group):
    model = device.shard(Experts())
    with pytest.raises(CollectiveError, match="ran different blocks"):
        model(rows_of(0), group.rank).sum().backward()


@on_eager
def test_parameters_stay_sharded_after_a_pass_with_no_backward(device, group):
    module = Odd()
    module.scale.tag = module.layers[4].weight.tag = "kept"
    model = device.shard(module)
    before = list(model.parameters())
    model(device.to(rows_of(0)))
    assert all(old is new for old, new in zip(before, model.parameters(), strict=True))
    assert module.scale.tag == module.layers[4].weight.tag == "kept"


@on_eager
def test_batch_norm_and_a_frozen_block_in_bfloat16(device, group):
    module = seeded(lambda: nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 3)))
    reference, model = copy.deepcopy(module), device.shard(module, dtype=torch.bfloat16)
    for thawed in (False, True):
        module[0].requires_grad_(thawed)
        output = model(device.to(rows_of(0)))
        output.float().square().sum().backward()
        assert output.dtype is torch.bfloat16
        torch.testing.assert_close(output.float().cpu(), reference(rows_of(0)), atol=0.05, rtol=0)
    assert {parameter.grad.dtype for parameter in model.parameters()} == {torch.float32}
    torch.testing.assert_close(module[1].running_mean.cpu(), reference[1].running_mean, atol=0.01, rtol=0)


@on_ranks(full="cpu")
def test_compiling_after_sharding(device, group):
    reference = seeded(layers)
    model = device.compile(device.shard(copy.deepcopy(reference)), backend="aot_eager")
    for each in (model, reference):
        each(rows_of(0)).sum().backward()
    torch.testing.assert_close(device.clip_grad_norm(model, 1), nn.utils.clip_grad_norm_(reference.parameters(), 1))
    sharding.assert_same_state(sharding.whole_state(device, group, model), reference)


@on_ranks("cpu")
@pytest.mark.parametrize("wrap", ["shard", "data_parallel"])
@pytest.mark.parametrize("compiled", ["update", "step"])
def test_an_optimizer_or_a_whole_step_may_be_compiled(device, group, compiled, wrap):
    def train(model, batch):
        def compiling(name, function):
            is_compiled = name == compiled and model is not reference
            return torch.compile(function, backend="aot_eager") if is_compiled else function

        optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
        update = compiling("update", optimizer.step)

        def step():
            (model(batch).square().mean() + sum(each.square().sum() for each in model.parameters())).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1)
            update()
            optimizer.zero_grad()

        for _ in range(2):
            compiling("step", step)()

    torch.compiler.reset()
    reference = seeded(layers)
    model = getattr(device, wrap)(copy.deepcopy(reference))
    train(reference, torch.cat([rows_of(rank) for rank in range(group.world_size)]))
    train(model, rows_of(group.rank))
    sharding.assert_same_state(sharding.whole_state(device, group, model), reference, 1e-6)


@on_ranks("cpu")
@pytest.mark.parametrize(("package", "is_refused"), [("apex.optimizers", True), ("optimi.adam", False)])
def test_an_optimizer_with_kernels_of_its_own_is_refused_before_it_steps(device, group, package, is_refused):
    model = device.shard(seeded(layers))
    optimizer = type("FusedAdam", (torch.optim.Adam,), {"__module__": package})(model.parameters())
    model(rows_of(0)).sum().backward()
    with pytest.raises(ArgumentError, match="apex's FusedAdam has kernels") if is_refused else nullcontext():
        device.step(optimizer)
    assert bool(optimizer.state) != is_refused


@on_ranks("gaudi3-eager", full=("trn2-native", "tpu-v6e-native"))
def test_the_devices_memory_holds_a_share(device, group):
    def used():
        for _ in range(3):  # Freeing a module can free tensors that hold further cycles.
            gc.collect()
        return device.memory().used

    module = nn.Sequential(*(nn.Linear(128, 128) for _ in range(16)))
    whole, before = sum(parameter.nbytes for parameter in module.parameters()), used()
    torch.accelerator.reset_peak_memory_stats()
    model = device.shard(module)
    assert used() - before == pytest.approx(whole / group.world_size, rel=0.01)
    assert device.memory().peak - before < whole * (1 / group.world_size + 1 / 16)
    optimizer = torch.optim.AdamW(model.parameters())
    with model.no_sync():
        model(device.to(torch.ones(1, 128))).sum().backward()
    device.step(optimizer)
    # Weights, gradients and two moments.
    assert used() - before == pytest.approx(4 * whole / group.world_size, rel=0.02)
    del module, model, optimizer
    assert used() - before < whole / 100


@pytest.mark.quick
@pytest.mark.parametrize(
    ("blocks", "expected"),
    [
        (None, ["body.0", "body.1", ""]),
        (nn.TransformerEncoderLayer, ["body.0", "body.1", ""]),
        (nn.ModuleList, ["body.0", "body.1", ""]),
        (lambda module: getattr(module, "out_features", 0) == 2, ["head.0", ""]),
        (
            (nn.MultiheadAttention, nn.TransformerEncoderLayer),
            ["body.0.self_attn", "body.1.self_attn", "body.0", "body.1", ""],
        ),
    ],
)
def test_blocks(blocks, expected):
    module = nn.Module()
    module.head = nn.Sequential(nn.Linear(4, 2), nn.Tanh(), nn.Linear(2, 1))
    module.body = nn.ModuleList(nn.TransformerEncoderLayer(4, 2, 8) for _ in range(2))
    units = make_units(module, find_blocks(module, blocks))
    assert [unit.name for unit in units] == expected
    assert sorted(name for unit in units for name in unit.parameters) == sorted(dict(module.named_parameters()))


@on_ranks("trn2-native", full="cpu", world_size=4)
def test_a_step_takes_log_n_host_messages(device, group, monkeypatch):
    monkeypatch.syspath_prepend(REPOSITORY)
    from benchmarks.host_messages import count_messages

    assert count_messages(device, group) == 2

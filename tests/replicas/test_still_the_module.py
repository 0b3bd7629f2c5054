"""Ordinary habits beside `data_parallel`'s plain loop. The reference is one CPU process on the whole batch."""

import contextlib
import copy
import gc
import pickle
import weakref

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from accelerators import CheckpointError, CollectiveError
from support.ranks import PRESETS, on_ranks

everywhere = on_ranks("trn1-xla", quick="cpu", full=PRESETS)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.first, self.second = nn.Linear(3, 3), nn.Linear(3, 1), nn.Linear(3, 1)

    def encode(self, batch):
        return self.body(batch).tanh()

    def forward(self, batch, heads=True):
        features = self.encode(batch)
        return (self.first(features).mean(), self.second(features).mean()) if heads else features


def both_heads(net, features):
    return (net.first(features) * net.second(features)).mean()


def submodules_only(model, net, batch):
    net.first(net.encode(batch)).mean().backward()


def methods_of_the_wrapper(model, net, batch):
    model.first(model.encode(batch)).mean().backward()


def submodules_after_an_evaluation_with_gradients(model, net, batch):
    unused = model(batch)
    net.first(net.encode(batch)).mean().backward()
    return unused


def heads_outside(model, net, batch):
    both_heads(net, model(batch, heads=False)).backward()


def checkpointed_heads_outside(model, net, batch):
    checkpoint(both_heads, net, model(batch, heads=False), use_reentrant=True).backward()


def loss_in_chunks(model, net, batch):
    features = model(batch, heads=False)
    detached = features.detach().requires_grad_()
    for chunk in detached.chunk(2, dim=-2):
        both_heads(net, chunk).backward()
    features.backward(detached.grad)


def a_backward_pass_for_each_loss(model, net, batch):
    first, second = model(batch)
    first.backward(retain_graph=True)
    second.backward()


def the_sum_and_then_one_loss(model, net, batch):
    first, second = model(batch)
    (first + second).backward(retain_graph=True)
    second.backward()


def chosen_inputs(model, net, batch):
    sum(model(batch)).backward(inputs=list(net.first.parameters()))


def whole(model, net, batch):
    sum(model(batch)).backward()


HABITS = [
    submodules_only,
    methods_of_the_wrapper,
    submodules_after_an_evaluation_with_gradients,
    heads_outside,
    checkpointed_heads_outside,
    loss_in_chunks,
    a_backward_pass_for_each_loss,
    the_sum_and_then_one_loss,
    chosen_inputs,
]


@everywhere
@pytest.mark.parametrize("find_unused", [False, True])
@pytest.mark.parametrize("habit", HABITS)
def test_gradients_are_averaged_when_backward_returns(device, group, habit, find_unused):
    torch.manual_seed(0)
    reference, batches = Net(), torch.randn(group.world_size, 2, 3)
    model = device.data_parallel(device.to(copy.deepcopy(reference)), find_unused_parameters=find_unused)
    optimizer = torch.optim.SGD(model.parameters(), lr=0)
    for run in (habit, whole, habit, habit, whole):
        run(model, model.module, device.to(batches[group.rank]))
        run(reference, reference, batches)
        device.step(optimizer)
        ours, theirs = ({name: p.grad for name, p in net.named_parameters()} for net in (model.module, reference))
        assert_close(ours, theirs, check_device=False)
        model.zero_grad()
        reference.zero_grad()


@everywhere
def test_one_rank_may_run_a_submodule_backward_alone_under_no_sync(device, group):
    model, batch = device.data_parallel(device.to(Net())), device.to(torch.ones(2, 3))
    if group.rank == 0:
        with model.no_sync():
            submodules_only(model, model.module, batch)
        model.zero_grad()
    whole(model, model.module, batch * group.rank)
    device.step(torch.optim.SGD(model.parameters(), lr=1))
    assert len(set(group.all_gather_object(model.module.body.weight.sum().item()))) == 1


@on_ranks("cpu")
def test_a_sparse_embedding_leaves_the_gradients_beside_it_alone(device, group):
    class Added(nn.Module):
        def __init__(self):
            super().__init__()
            self.linear, self.table = nn.Linear(3, 3), nn.Embedding(2, 3, sparse=True)

        def forward(self, batch):
            return (self.linear(batch) + self.table(torch.tensor([0, 1]))).square().mean()

    torch.manual_seed(0)
    reference, batches = Added(), torch.randn(group.world_size, 2, 3)
    model = device.data_parallel(copy.deepcopy(reference))
    model(batches[group.rank]).backward()
    reference(batches).backward()
    for ours, theirs in zip(model.parameters(), reference.parameters(), strict=True):
        assert_close(ours.grad.to_dense(), theirs.grad.to_dense())


def under_no_sync(model, batch):
    with model.no_sync():
        whole(model, model.module, batch)


def assigned(model, batch):
    parameters = list(model.parameters())
    for parameter, gradient in zip(parameters, torch.autograd.grad(sum(model(batch)), parameters), strict=True):
        parameter.grad = gradient


@everywhere
@pytest.mark.parametrize("closure", [False, True])
@pytest.mark.parametrize("make_gradients", [under_no_sync, assigned])
def test_a_step_refuses_gradients_that_nobody_averaged_unless_they_are_equal(device, group, make_gradients, closure):
    model, batch = device.data_parallel(device.to(Net())), device.to(torch.ones(2, 3))
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    whole(model, model.module, batch)
    device.step(optimizer, zero_grad=True)

    def step(batch):
        optimizer.zero_grad()
        device.step(optimizer, (lambda: make_gradients(model, batch)) if closure else make_gradients(model, batch))
        return model.module.body.weight.tolist()

    before = model.module.body.weight.tolist()
    with pytest.raises(CollectiveError, match=r"Nobody has averaged .* 'body\.weight'"):
        step(batch * group.rank)
    assert model.module.body.weight.tolist() == before
    assert step(batch) != before


@on_ranks("cpu")
@pytest.mark.parametrize("averaged_before", [False, True])
def test_a_step_refuses_what_a_failed_backward_pass_has_left(device, group, averaged_before):
    model, batch = device.data_parallel(Net()), torch.ones(3) * group.rank
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    sum(model(batch)).backward()
    device.step(optimizer, zero_grad=True)
    if averaged_before:
        sum(model(batch)).backward()
    failing = model.module.body.weight.register_hook(lambda gradient: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        sum(model(batch)).backward()
    failing.remove()
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(CollectiveError):
        device.step(optimizer)
    assert_close(model.state_dict(), before)

    model.zero_grad()
    model.module.encode(batch).sum().backward()
    assert_close(*group.all_gather_object(model.module.body.weight.grad))


@everywhere
def test_a_direct_step_is_checked_too_except_inside_no_sync(device, group):
    model, batch = device.data_parallel(device.to(nn.Linear(3, 1))), device.to(torch.ones(3) * group.rank)
    parameters = list(model.parameters())
    optimizer = torch.optim.SGD(parameters, lr=1)

    def assign():
        for parameter, gradient in zip(parameters, torch.autograd.grad(model(batch).sum(), parameters), strict=True):
            parameter.grad = gradient

    assign()
    with pytest.raises(CollectiveError, match="Nobody has averaged"):
        optimizer.step()
    before = model.module.weight.detach().cpu().clone()
    with model.no_sync():
        optimizer.step()
        device.mark_step()
    assert_close(model.module.weight.detach().cpu(), before - group.rank)
    with pytest.raises(CollectiveError, match="Nobody has averaged"):
        optimizer.step(assign)


@everywhere
@pytest.mark.parametrize("habit", ["step", "submodule", "no_grad", "no_sync"])
def test_buffers_are_rank_zeros_when_they_are_read(device, group, habit):
    torch.manual_seed(0)
    reference, batches = nn.Sequential(nn.BatchNorm1d(3)), torch.randn(group.world_size, 4, 3)
    model, batch = device.data_parallel(device.to(copy.deepcopy(reference))), device.to(batches[group.rank])
    reference(batches[0])
    if habit == "no_grad":
        with torch.no_grad():
            model(batch)
    elif habit == "no_sync":
        with model.no_sync():
            model(batch).sum().backward()
        with torch.no_grad():
            model.eval()(batch)
    else:
        (model if habit == "step" else model.module[0])(batch).sum().backward()
    device.mark_step()
    assert_close(model.module.state_dict(), reference.state_dict(), check_device=False)
    if group.rank == 0:  # Nothing is left to send, so one rank may evaluate alone.
        with torch.no_grad():
            assert_close(model.eval()(batch).cpu(), reference.eval()(batches[0]))


@on_ranks("trn1-xla", full="tpu-v4-xla")
@pytest.mark.parametrize("kind", [nn.BatchNorm1d, nn.InstanceNorm1d])
def test_xla_stores_the_unbiased_variance(device, kind):
    reference, batch = kind(3, affine=True, track_running_stats=True), torch.randn(2, 3, 4)
    norm = device.to(copy.deepcopy(reference))
    for module, inputs in ((norm, device.to(batch)), (reference, batch)):
        (module(inputs) * inputs).sum().backward()
    device.mark_step()
    assert_close(norm.state_dict(), reference.state_dict(), check_device=False)
    assert_close(norm.weight.grad.cpu(), reference.weight.grad)
    assert_close(norm.eval()(device.to(batch)).cpu(), reference.eval()(batch))


@everywhere
def test_a_wrapper_is_freed_after_a_forward_pass_without_a_backward_pass(device, group):
    model = device.data_parallel(device.to(Net()))
    model(device.to(torch.ones(2, 3)))
    module = weakref.ref(model.module)
    del model
    gc.collect()
    assert module() is None


@everywhere
@pytest.mark.parametrize("wrap", ["data_parallel", "shard"])
def test_the_wrapper_loads_the_bare_modules_keys_too(device, group, wrap):
    if wrap == "shard" and wrap not in device.capabilities:
        pytest.skip("This stack cannot shard.")
    state, model = group.broadcast_object(Net().state_dict()), getattr(device, wrap)(device.to(Net()))
    model.load_state_dict(state)
    assert_close(device.full_state_dict(model), {} if group.rank else state)


class Saves(nn.Linear):
    def save_pretrained(self, folder, state_dict=None):
        folder.mkdir(exist_ok=True)
        with (folder / "writers").open("a") as file:
            file.write("x")
        torch.save({key: value.cpu() for key, value in (state_dict or self.state_dict()).items()}, folder / "weights")


@everywhere
def test_save_pretrained_is_written_once_whichever_ranks_call_it(device, group, tmp_path):
    model = device.data_parallel(device.to(Saves(2, 2)))

    def assert_written(name, times=1):
        assert (tmp_path / name / "writers").read_text() == "x" * times
        assert_close(torch.load(tmp_path / name / "weights"), model.module.state_dict(), check_device=False)

    for times in (1, 2):
        model.module.save_pretrained(tmp_path / "all")
        assert_written("all", times)
        group.barrier()
    model.module.save_pretrained(tmp_path / "given", state_dict=device.full_state_dict(model))
    assert_written("given")
    model.module.save_pretrained(tmp_path / f"rank{group.rank}")
    assert_written(f"rank{group.rank}")
    with pytest.raises((CheckpointError, FileNotFoundError), match="No such file"):
        model.module.save_pretrained(tmp_path / "missing" / "parent")


@on_ranks("cpu")
def test_a_copy_of_the_bare_module_saves_itself_and_pickles_without_the_library(device, group, tmp_path):
    model = device.data_parallel(Saves(2, 2))
    twin = copy.deepcopy(model.module)
    nn.init.zeros_(twin.weight)
    twin.save_pretrained(tmp_path / str(group.rank))
    assert not torch.load(tmp_path / str(group.rank) / "weights")["weight"].any()
    assert b"accelerators.distributed" not in pickle.dumps(model.module)


@pytest.mark.frameworks
@on_ranks("cpu", "trn1-xla", preload="transformers")
def test_transformers_and_peft_save_on_all_ranks(device, group, tmp_path):
    from peft import LoraConfig, PeftModel, get_peft_model
    from transformers import GPT2Config, GPT2LMHeadModel

    torch.manual_seed(0)
    config = GPT2Config(vocab_size=8, n_embd=4, n_layer=1, n_head=1, bos_token_id=0, eos_token_id=0)
    base = device.data_parallel(device.to(GPT2LMHeadModel(config)))
    base.module.save_pretrained(tmp_path / "base")
    loaded = GPT2LMHeadModel.from_pretrained(tmp_path / "base")
    assert_close(loaded.state_dict(), base.module.state_dict(), check_device=False)
    lora = LoraConfig(r=2, target_modules=["c_attn"], fan_in_fan_out=True, init_lora_weights=False)
    tuned = device.data_parallel(device.to(get_peft_model(copy.deepcopy(loaded), lora)))
    tuned.module.save_pretrained(tmp_path / "adapter")
    adapted = PeftModel.from_pretrained(loaded, tmp_path / "adapter", torch_device="cpu")
    assert_close(adapted.state_dict(), tuned.module.state_dict(), check_device=False)


@on_ranks("cpu")
@pytest.mark.parametrize("by_hand", [False, True])
def test_an_optimizer_inside_another_may_hold_other_parameters_on_each_rank(device, group, by_hand):
    from torch.distributed.optim import ZeroRedundancyOptimizer

    model = device.data_parallel(nn.Linear(3, 1))
    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.SGD, lr=1)
    before = model.module.weight.detach().clone()
    for _ in range(2):
        model.zero_grad()
        model(torch.ones(3) * group.rank).sum().backward()
        for parameter in model.parameters() if by_hand else ():
            parameter.grad = parameter.grad.clone()
        optimizer.step()
    assert_close(model.module.weight.detach(), before - 1)


@on_ranks("cpu")
def test_a_step_sees_local_values_that_were_copied_into_an_averaged_gradient(device, group):
    model = device.data_parallel(nn.Linear(3, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    model(torch.ones(3)).sum().backward()
    optimizer.step()
    model.module.bias.grad.fill_(group.rank)
    with pytest.raises(CollectiveError, match="Nobody has averaged"):
        optimizer.step()


@everywhere
@pytest.mark.parametrize("change", ["cast and back", "memory format"])
def test_gradients_are_averaged_after_the_parameters_are_converted(device, group, change):
    torch.manual_seed(0)
    plain, images = nn.Conv2d(2, 3, 2), torch.randn(group.world_size, 2, 3, 3)
    model = device.data_parallel(device.to(copy.deepcopy(plain)))
    for step in range(4):
        for each in (plain, model) if step == 2 else ():
            each.bfloat16().float() if change == "cast and back" else each.to(memory_format=torch.channels_last)
        plain.zero_grad(), model.zero_grad()
        plain(images).square().mean().backward()
        model(device.to(images[group.rank][None])).square().mean().backward()
        device.mark_step()
        assert_close(model.module.weight.grad.cpu(), plain.weight.grad)


@on_ranks("cpu", full=("gaudi3-eager", "trn1-xla"))
@pytest.mark.parametrize("wrap", ["data_parallel", "shard"])
def test_a_step_refuses_a_shared_parameter_outside_the_model_but_not_a_ranks_own(device, group, wrap):
    model = getattr(device, wrap)(device.to(nn.Linear(3, 1)) if wrap == "data_parallel" else nn.Linear(3, 1))

    def step(value):
        scale = nn.Parameter(device.to(torch.tensor([value])))
        (model(device.to(torch.full((3,), group.rank + 2.0))) * scale).sum().backward()
        device.step(torch.optim.SGD([*model.parameters(), scale], lr=0.1), zero_grad=True)
        return scale.item()

    assert step(group.rank + 2.0) != group.rank + 2.0
    with pytest.raises(CollectiveError, match=r"shape \[1\] outside the wrapped model"):
        step(2.0)


@on_ranks("tpu-v4-xla")
def test_an_average_that_is_kept_through_data_survives_the_marks(device, group):
    model = device.data_parallel(device.to(nn.Linear(3, 1)))
    average, optimizer = device.to(torch.zeros(1)), torch.optim.SGD(model.parameters(), lr=1)
    start = model.module.bias.item()
    for _ in range(3):
        model(device.to(torch.ones(3))).sum().backward()
        device.step(optimizer, zero_grad=True)
        average.data.add_(model.module.bias.data, alpha=1 / 3)
    assert average.item() == pytest.approx(start - 2, abs=1e-5)


@on_ranks("cpu", full=("gaudi3-eager", "trn1-xla"))
@pytest.mark.parametrize("begins", ["to get a gradient", "to train", "in a new group", "after no_sync"])
def test_a_shared_parameter_outside_the_model_is_refused_at_a_later_step_too(device, group, begins):
    model, scale = device.data_parallel(device.to(nn.Linear(3, 1))), nn.Parameter(device.to(torch.ones(1)))
    optimizer = torch.optim.SGD([*model.parameters(), *([] if begins == "in a new group" else [scale])], lr=0.1)
    batch = device.to(torch.full((3,), group.rank + 2.0))
    scale.requires_grad_(begins != "to train")
    with model.no_sync() if begins == "after no_sync" else contextlib.nullcontext():
        (model(batch * 0) + scale * 0).sum().backward()
        optimizer.step()
    optimizer.zero_grad()

    scale.requires_grad_().grad = None
    if begins == "in a new group":
        optimizer.add_param_group({"params": [scale]})
    (model(batch) * scale).sum().backward()
    with pytest.raises(CollectiveError, match=r"shape \[1\] outside the wrapped model"):
        optimizer.step()
    assert scale.item() == 1

    scale.grad = group.all_reduce(scale.grad, "mean")
    optimizer.step()
    assert len(set(group.all_gather_object(scale.item()))) == 1
    assert scale.item() != 1


@on_ranks("cpu")
def test_a_step_inside_the_backward_pass_is_refused_by_name(device, group):
    model = device.data_parallel(nn.Linear(3, 1, bias=False))
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    model.module.weight.register_post_accumulate_grad_hook(lambda _: optimizer.step())
    with pytest.raises(CollectiveError, match="steps inside the backward pass"):
        model(torch.ones(3) * group.rank).sum().backward()

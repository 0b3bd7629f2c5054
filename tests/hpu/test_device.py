"""The plugin's training members, on two ranks that are each shown one module, as under Ray."""

import copy
import os
import sys
from unittest import mock

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from accelerators import ArgumentError, DTypeError
from support.hpu import PRESETS
from support.ranks import jobs, on_ranks

LAZY = os.environ.get("ACCELERATORS_SIMULATE") == "gaudi2-lazy"
# With such masks the plugin must be the one to load the bridge. test_startup.py has it import torch as well.
COMMON = {"PT_HPU_WEIGHT_SHARING": 0, "TORCH_DEVICE_BACKEND_AUTOLOAD": 0}
WORKERS = [COMMON | {"HABANA_VISIBLE_MODULES": module} for module in (6, 2)]

on_both_presets = on_ranks(*PRESETS, quick="gaudi2-lazy", env=WORKERS)


def tied_model():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(7, 4), nn.LayerNorm(4), nn.Linear(4, 7, bias=False))
    model[2].weight = model[0].weight
    return model


def loss_of(model, tokens):
    return nn.functional.cross_entropy(model(tokens), (tokens + 1) % 7)


@on_both_presets
def test_each_rank_claims_the_module_that_it_was_shown(device, group):
    assert (device.torch_device, group.backend) == (torch.device("hpu:0"), "hccl")
    assert torch.hpu.is_initialized()
    assert group.all_gather_object(os.environ["HLS_MODULE_ID"]) == ["6", "2"]


@on_both_presets
def test_integers_stay_exact_or_are_refused(device, group):
    assert group.all_reduce(device.to(torch.tensor(2**24 if group.rank else 1))).item() == 2**24 + 1
    batch = {"ids": torch.tensor([2**40])}
    if LAZY:
        with pytest.raises(DTypeError, match=r"ids.*1099511627776"):
            device.to(batch)
    else:
        assert group.all_reduce(device.to(batch)["ids"] + group.rank).item() == 2**41 + 1


@on_both_presets
def test_training_with_tied_weights_matches_one_process(device, group):
    reference, model = tied_model(), device.data_parallel(device.to(tied_model()))
    assert model.module[2].weight is model.module[0].weight
    assert model.device_ids is None
    optimizers = [torch.optim.SGD(each.parameters(), 0.1, momentum=0.9) for each in (reference, model)]
    tokens = torch.arange(6)
    for _ in range(3):
        loss_of(reference, tokens).backward()
        optimizers[0].step()
        loss_of(model, device.to(tokens.chunk(2)[group.rank])).backward()
        device.step(optimizers[1])
        for optimizer in optimizers:
            optimizer.zero_grad()
    assert_close(model.module[0].weight.cpu(), reference[0].weight)


@on_both_presets
def test_lazy_steps_are_marked_before_and_after_the_update(device):
    weight, events = nn.Parameter(torch.ones(1, device="hpu")), []
    optimizer = torch.optim.SGD([weight], 0.25)

    def closure():
        optimizer.zero_grad()
        weight.sum().backward()
        events.append("backward")
        return "loss"

    core = sys.modules["habana_frameworks.torch.core"]
    with mock.patch.object(core, "mark_step", lambda: events.append(weight.item())):
        closure()
        device.step(optimizer)
        assert device.step(optimizer, closure) == "loss"
        device.mark_step()
    assert events == (["backward", 1, 0.75, "backward", 0.75, 0.5, 0.5] if LAZY else ["backward"] * 2)


@on_both_presets
def test_a_scaler_is_stepped(device):
    weight, scaler = nn.Parameter(torch.ones(1, device="hpu")), torch.amp.GradScaler("hpu")
    scaler.scale(weight.sum()).backward()
    device.step(torch.optim.SGD([weight], 0.25), scaler=scaler)
    assert weight.item() == 0.75


@on_both_presets
def test_only_lazy_copies_are_made_to_block(device):
    with mock.patch.object(torch.Tensor, "to") as move:
        device.to(torch.ones(1), non_blocking=True)
    assert move.call_args.kwargs["non_blocking"] != LAZY


@on_both_presets
def test_autocast_keeps_running_statistics(device):
    model = device.to(nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2)))
    with device.autocast():
        assert model(torch.rand(4, 2, device="hpu")).dtype == torch.bfloat16
    assert model[1].running_mean.abs().sum() > 0
    with device.autocast(torch.float16):
        assert model[0](torch.rand(4, 2, device="hpu")).dtype == torch.float16


@on_both_presets
def test_seeds_and_states_repeat_the_cards_draws(device):
    device.manual_seed(3)
    state = device.get_rng_state()
    first = torch.rand(4, device="hpu").tolist()
    assert torch.rand(4, device="hpu").tolist() != first
    device.set_rng_state(state)
    assert torch.rand(4, device="hpu").tolist() == first
    device.manual_seed(3)
    assert torch.rand(4, device="hpu").tolist() == first


@on_both_presets
def test_recompute_repeats_dropout(device):
    data = torch.ones(64, device="hpu", requires_grad=True)
    output = device.recompute(lambda tensor: nn.functional.dropout(tensor) ** 2 / 2, data)
    output.sum().backward()
    assert_close(data.grad, 2 * output.detach())


@on_both_presets
def test_memory_is_the_cards(device):
    device.synchronize()
    before = device.memory()
    held = torch.ones(2**20, device="hpu")
    after = device.memory()
    assert 0.9 * held.nbytes < after.used - before.used <= held.nbytes
    assert (after.peak, after.total) == (after.used, (96 if LAZY else 128) * 2**30)


@on_both_presets
def test_only_eager_mode_compiles(device):
    layer, data = device.to(nn.Linear(2, 2)), torch.ones(2, device="hpu")
    with mock.patch.object(torch, "compile", wraps=torch.compile) as compiler:
        compiled = device.compile(layer, fullgraph=True)
    assert_close(compiled(data), copy.deepcopy(layer)(data))
    if LAZY:
        assert compiled is layer
    else:
        assert compiler.call_args.kwargs == {"backend": "hpu_backend", "fullgraph": True}
        with pytest.raises(ArgumentError, match="inductor"):
            device.compile(layer, backend="inductor")


def train_gpt2(device, group):
    from transformers import GPT2Config, GPT2LMHeadModel

    device.manual_seed(group.rank)
    gpt = device.to(GPT2LMHeadModel(GPT2Config(vocab_size=50, n_positions=8, n_embd=16, n_layer=1, n_head=2)))
    model, tokens, losses = device.data_parallel(gpt), device.to(torch.randint(50, (2, 8))), []
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    for _ in range(8):
        with device.autocast():
            output = model(input_ids=tokens, labels=tokens)
        output.loss.backward()
        device.step(optimizer)
        optimizer.zero_grad()
        losses.append(group.all_reduce(output.loss, "mean").item())
    return losses, output.logits.dtype, gpt.lm_head.weight is gpt.transformer.wte.weight, gpt.lm_head.weight.tolist()


@pytest.mark.frameworks
@pytest.mark.parametrize("job", jobs("gaudi2-lazy", preload="transformers"))
def test_gpt2_trains_in_bfloat16_with_tied_weights(job):
    first, second = job.run(train_gpt2)
    losses, dtype, tied, _ = first
    assert first == second
    assert (dtype, tied) == (torch.bfloat16, True)
    assert losses[-1] < losses[0] - 0.5


@on_ranks("gaudi2-lazy")
@pytest.mark.parametrize("with_closure", [False, True])
def test_step_can_clear_the_gradients(device, with_closure):
    weight = device.to(torch.ones(1)).requires_grad_()
    if not with_closure:
        weight.sum().backward()
    closure = (lambda: weight.sum().backward()) if with_closure else None
    device.step(torch.optim.SGD([weight], lr=0.25), closure, zero_grad=True)
    assert (weight.item(), weight.grad) == (0.75, None)

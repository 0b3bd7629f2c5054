"""Run by test_presets.py on two ranks, each shown one module as under Ray: the plugin's training members."""

import copy
import os
import sys
from unittest import mock

import pytest

from accelerators import ArgumentError, DTypeError, get_device
from support.hpu import run_checks

device = get_device()
group = device.init_process_group()
LAZY = device.probe().stack == "lazy"

import torch  # noqa: E402  The other order is in test_startup.py.
from torch import nn  # noqa: E402
from torch.testing import assert_close  # noqa: E402


def tied_model():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(7, 4), nn.LayerNorm(4), nn.Linear(4, 7, bias=False))
    model[2].weight = model[0].weight
    return model


def loss_of(model, tokens):
    return nn.functional.cross_entropy(model(tokens), (tokens + 1) % 7)


def check_each_rank_claims_the_module_that_it_was_shown():
    assert (device.torch_device, group.backend) == (torch.device("hpu:0"), "hccl")
    assert torch.hpu.is_initialized()
    assert group.all_gather_object(os.environ["HLS_MODULE_ID"]) == ["6", "2"]


def check_integers_stay_exact_or_are_refused():
    assert group.all_reduce(device.to(torch.tensor(2**24 if group.rank else 1))).item() == 2**24 + 1
    batch = {"ids": torch.tensor([2**40])}
    if LAZY:
        with pytest.raises(DTypeError, match=r"ids.*1099511627776"):
            device.to(batch)
    else:
        assert group.all_reduce(device.to(batch)["ids"] + group.rank).item() == 2**41 + 1


def check_training_with_tied_weights_matches_one_process():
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


def check_lazy_steps_are_marked_before_and_after_the_update():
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


def check_a_scaler_is_stepped():
    weight, scaler = nn.Parameter(torch.ones(1, device="hpu")), torch.amp.GradScaler("hpu")
    scaler.scale(weight.sum()).backward()
    device.step(torch.optim.SGD([weight], 0.25), scaler=scaler)
    assert weight.item() == 0.75


def check_only_lazy_copies_are_made_to_block():
    with mock.patch.object(torch.Tensor, "to") as move:
        device.to(torch.ones(1), non_blocking=True)
    assert move.call_args.kwargs["non_blocking"] != LAZY


def check_autocast_keeps_running_statistics():
    model = device.to(nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2)))
    with device.autocast():
        assert model(torch.rand(4, 2, device="hpu")).dtype == torch.bfloat16
    assert model[1].running_mean.abs().sum() > 0
    with device.autocast(torch.float16):
        assert model[0](torch.rand(4, 2, device="hpu")).dtype == torch.float16


def check_seeds_and_states_repeat_the_cards_draws():
    device.manual_seed(3)
    state = device.get_rng_state()
    first = torch.rand(4, device="hpu").tolist()
    assert torch.rand(4, device="hpu").tolist() != first
    device.set_rng_state(state)
    assert torch.rand(4, device="hpu").tolist() == first
    device.manual_seed(3)
    assert torch.rand(4, device="hpu").tolist() == first


def check_recompute_repeats_dropout():
    data = torch.ones(64, device="hpu", requires_grad=True)
    output = device.recompute(lambda tensor: nn.functional.dropout(tensor) ** 2 / 2, data)
    output.sum().backward()
    assert_close(data.grad, 2 * output.detach())


def check_memory_is_the_cards():
    device.synchronize()
    before = device.memory()
    held = torch.ones(2**20, device="hpu")
    after = device.memory()
    assert 0.9 * held.nbytes < after.used - before.used <= held.nbytes
    assert (after.peak, after.total) == (after.used, (96 if LAZY else 128) * 2**30)


def check_only_eager_mode_compiles():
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


if __name__ == "__main__":
    with group:
        run_checks(dict(globals()))

"""`XLADevice` on two ranks whose ordinals are the reverse of the launcher's ranks."""

import copy
import math
import os

import pytest
import torch
import torch.distributed as dist
import torch_xla
import torch_xla.debug.metrics as metrics
from torch import nn
from torch.testing import assert_close

from accelerators import ArgumentError, CollectiveError, DTypeError, RendezvousError, get_device
from accelerators._xla.runtime import start
from support.tpu import report, run_checks

device = get_device()


def pair(build=lambda: nn.Sequential(nn.Linear(3, 3), nn.Tanh(), nn.Linear(3, 3)), **options):
    """A model on the CPU, its data-parallel copy, and four batches."""
    device.manual_seed(0)
    reference = build()
    return reference, device.data_parallel(device.to(copy.deepcopy(reference)), **options), torch.randn(4, 2, 3)


def loss(model, batch):
    return model(batch.to(next(model.parameters()).device)).square().mean()


def assert_same_gradients(model, reference):
    ours, theirs = ([each.grad for each in module.parameters()] for module in (model, reference))
    assert_close(ours, theirs, check_device=False)


def draw():
    return torch.rand(4, device=device.torch_device).tolist()


def check_the_groups_rank_is_the_runtimes():
    assert group.ranks.rank == int(os.environ["RANK"]) == 1 - group.rank
    assert group.all_gather(device.to(torch.tensor([group.ranks.rank]))).tolist() == [1, 0]
    assert group.broadcast(device.to(torch.tensor(group.ranks.rank))).item() == 1
    assert group.broadcast_object(group.ranks.rank) == 1


def check_gradients_are_averaged_when_backward_returns():
    for options in ({}, {"bucket_cap_mb": 1}):
        reference, model, batches = pair(**options)
        loss(model, batches[group.rank]).backward()
        loss(reference, batches[:2]).backward()
        assert_same_gradients(model, reference)


def check_no_sync_accumulates_locally_and_the_next_backward_averages_all():
    reference, model, batches = pair()
    with model.no_sync():
        loss(model, batches[group.rank]).backward()
    device.mark_step()
    loss(reference, batches[group.rank]).backward()
    assert_same_gradients(model, reference)
    loss(model, batches[2 + group.rank]).backward()
    reference.zero_grad()
    (2 * loss(reference, batches)).backward()
    assert_same_gradients(model, reference)


def check_clipped_steps_reach_the_cpus_weights_and_end_the_graph():
    reference, model, batches = pair()
    optimizers = [torch.optim.SGD(each.parameters(), lr=0.5) for each in (model, reference)]
    for both in batches.split(2):
        loss(model, both[group.rank]).backward()
        loss(reference, both).backward()
        for module, optimizer in zip((model, reference), optimizers, strict=True):
            nn.utils.clip_grad_norm_(module.parameters(), 0.1)
            device.step(optimizer)
            optimizer.zero_grad()
        assert not any(torch_xla._XLAC._check_tensor_need_materialization(list(model.parameters())))
    assert_close(list(model.parameters()), list(reference.parameters()), check_device=False)


def check_tied_weights_stay_tied_and_are_averaged_once():
    def build():
        model = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3))
        model[1].weight = model[0].weight
        return model

    reference, model, batches = pair(build)
    assert model.module[0].weight is model.module[1].weight
    loss(model, batches[group.rank]).backward()
    loss(reference, batches[:2]).backward()
    assert_same_gradients(model, reference)


def check_every_rank_starts_from_rank_zeros_state_even_an_infinite_one():
    module = nn.Linear(1, 1)
    nn.init.constant_(module.weight, group.rank + 1)
    module.register_buffer("mask", torch.tensor([-math.inf, group.rank]))
    module.register_buffer("count", torch.tensor(2**40 + group.rank))
    module = device.data_parallel(device.to(module)).module
    assert (module.weight.item(), module.mask.tolist(), module.count.item()) == (1, [-math.inf, 0], 2**40)


def check_buffers_follow_rank_zero_after_a_training_pass():
    _, model, batches = pair(lambda: nn.BatchNorm1d(3))
    loss(model, batches[group.rank]).backward()
    loss(model.eval(), batches[0])
    assert_close(model.module.running_mean.cpu(), 0.1 * batches[0].mean(0))


class Branches(nn.Module):
    def __init__(self):
        super().__init__()
        self.heads = nn.ModuleList(nn.Linear(3, 1) for _ in range(3))

    def forward(self, batch, head):
        return self.heads[head](batch).sum()


def check_unused_parameters_are_an_error_unless_allowed():
    _, model, batches = pair(Branches)
    with pytest.raises(CollectiveError, match="find_unused_parameters"):
        model(device.to(batches[0]), group.rank).backward()
    reference, model, batches = pair(Branches, find_unused_parameters=True)
    model(device.to(batches[0]), group.rank).backward()
    ((reference(batches[0], 0) + reference(batches[0], 1)) / 2).backward()
    assert_same_gradients(model, reference)


def check_wrong_models_and_options_are_named():
    with pytest.raises(CollectiveError, match="rank 1 differ"):
        device.data_parallel(device.to(nn.Linear(1, 1 + group.rank)))
    with pytest.raises(ArgumentError, match=r"device\.to"):
        device.data_parallel(nn.Linear(1, 1))
    with pytest.raises(ArgumentError, match="'bucket_size'"):
        device.data_parallel(device.to(nn.Linear(1, 1)), bucket_size=1)


class Twice(nn.Module):
    """Uses one layer in two segments, the first of whose inputs needs no gradient."""

    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(3, 3)

    def forward(self, batch):
        for _ in range(2):
            batch = (device.recompute(self.segment, {"x": batch}) if batch.is_xla else self.segment({"x": batch}))["y"]
        return batch

    def segment(self, inputs):
        return {"y": self.layer(inputs["x"]).tanh()}


def check_recomputed_segments_may_share_parameters_and_take_nests():
    reference, model, batches = pair(Twice)
    loss(model, batches[group.rank]).backward()
    loss(reference, batches[:2]).backward()
    assert_same_gradients(model, reference)


def check_recompute_replays_dropout_and_leaves_the_generator_alone():
    outcomes = []
    for run in (device.recompute, lambda function, *args: function(*args)):
        device.manual_seed(0)
        ones = torch.ones(64, device=device.torch_device, requires_grad=True)
        output = run(nn.Dropout(), ones)
        between = draw()
        output.sum().backward()
        assert 0 < ones.grad.count_nonzero() < 64
        assert_close(ones.grad, output)
        outcomes.append((output.tolist(), between, draw()))
    assert outcomes[0] == outcomes[1]


def check_the_seed_and_the_saved_state_reach_the_device():
    device.manual_seed(1)
    first = draw()
    state, second = device.get_rng_state(), draw()
    device.manual_seed(1)
    assert draw() == first != second
    device.manual_seed(2)
    assert draw() != first
    device.set_rng_state(state)
    assert draw() == second


def check_an_extra_mark_changes_no_later_draw():
    device.manual_seed(3)
    expected = [draw(), draw()]
    device.manual_seed(3)
    first = draw()
    device.mark_step()
    device.synchronize()
    assert [first, draw()] == expected


def check_steps_with_dropout_compile_nothing_new():
    model = device.to(nn.Sequential(nn.Linear(3, 3), nn.Dropout()))
    optimizer, counts = torch.optim.SGD(model.parameters(), lr=0.1), []
    for _ in range(4):
        loss(model, torch.randn(2, 3)).backward()
        device.step(optimizer)
        optimizer.zero_grad()
        device.synchronize()
        counts.append(metrics.counter_value("UncachedCompile"))
    assert counts[1] == counts[3] > 0


def check_autocast_is_bfloat16_alone():
    matrix = device.to(torch.ones(2, 2))
    with device.autocast():
        assert (matrix @ matrix).dtype == torch.bfloat16
    with pytest.raises(DTypeError, match="bfloat16"):
        device.autocast(torch.float16)


def check_memory_is_the_runtimes():
    held = device.to(torch.ones(2**16))
    memory = device.memory()
    assert memory.total == 32 * 2**30
    assert memory.peak >= memory.used >= held.nbytes


def check_compile_goes_through_openxla():
    if group.rank == 0:
        assert device.compile(lambda x: x * 2 + 1)(device.to(torch.ones(2))).tolist() == [3, 3]
        assert metrics.counter_value("DynamoExtractCompiledGraph")


def check_a_closed_group_can_be_started_again():
    group.close()
    with device.init_process_group() as again:
        assert again.all_reduce(device.to(torch.ones(1))).item() == 2


def check_a_group_that_goes_by_the_launchers_ranks_is_refused():
    dist.init_process_group("xla", store=dist.HashStore(), rank=group.ranks.rank, world_size=2)
    with pytest.raises(RendezvousError, match="wrong order"):
        start("tpu", "TPU", group.ranks)


if __name__ == "__main__":
    group = device.init_process_group()
    report(run_checks(globals()))

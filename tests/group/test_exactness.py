import random

import pytest
import torch

from accelerators import DTypePolicy
from accelerators.distributed.exact import reduce
from support.exactness import run_round
from support.processes import run_python
from support.ranks import PRESETS, on_ranks

FLOAT32_ONLY = DTypePolicy(reducible=frozenset({"float32"}))
INT32_AT_MOST = DTypePolicy(reducible=frozenset({"float32", "int32"}))


pytestmark = pytest.mark.filterwarnings("ignore:.*loses precision")


def run_rounds(group, preset):
    # Each round on XLA compiles some hundred graphs.
    for seed in range(
        1 if "xla" in preset or group.world_size != group.ranks.world_size else 15 if preset == "cpu" else 3
    ):
        run_round(group, random.Random(f"{group.world_size} {seed}"))


@on_ranks("gaudi2-lazy", "trn2-native", "trn1-xla", quick="cpu", full=PRESETS)
def test_collectives_match_exact_arithmetic(group, preset):
    run_rounds(group, preset)


@on_ranks("cpu", full=["gaudi2-lazy", "trn1-xla"], world_size=3)
def test_on_three_ranks(group, preset):
    run_rounds(group, preset)


@on_ranks("cpu", "gaudi2-lazy", "tpu-v4-xla", full=["gaudi3-eager", "trn2-native", "tpu-v6e-native"], world_size=4)
def test_on_a_subgroup(group, preset):
    with group.split(group.rank % 2) as half:
        run_rounds(half, preset)


@on_ranks("gaudi3-eager", quick="cpu", full=PRESETS)
@pytest.mark.parametrize("default", ["meta", "the device"])
def test_torch_s_default_device_does_not_reach_the_buffers(device, group, default):
    with torch.device("meta") if default == "meta" else device.torch_device:
        run_round(group, random.Random(default))
        assert group.all_gather_object(group.rank) == list(range(group.world_size))
        assert group.broadcast_object([group.rank], src=1) == [1]


class WholeJob:
    """A communicator for all ranks at once, whose values lie side by side. It adds them one by one, in their dtype."""

    def __init__(self, policy, size, numbers):
        self.policy, self.size, self.numbers = policy, size, numbers
        self.sent_per_number = 0

    def reduce(self, flat, op):
        assert op == "sum" and str(flat.dtype).removeprefix("torch.") in self.policy.reducible
        by_rank = flat.view(-1, self.size, self.numbers)
        self.sent_per_number += len(by_rank)
        total = torch.zeros_like(by_rank[:, 0])
        for addend in by_rank.unbind(1):
            total += addend
        return total.unsqueeze(1).expand_as(by_rank).flatten()


@pytest.mark.parametrize("policy", [FLOAT32_ONLY, INT32_AT_MOST], ids=["float32", "int32"])
@pytest.mark.parametrize("dtype", [torch.uint8, torch.int16, torch.int32, torch.int64], ids=str)
@pytest.mark.parametrize("world_size", [1, 2, 255, 4095, 4096])
def test_limbs_add_exactly_in_a_large_job(policy, dtype, world_size):
    if dtype == torch.int32 and policy is INT32_AT_MOST:
        dtype = torch.int8  # The backend would add that one itself.
    rng, limits = random.Random(world_size), torch.iinfo(dtype)
    ones = max(-1, limits.min) or limits.max
    rows = [
        [limits.max, limits.min, ones, *(rng.randint(limits.min, limits.max) for _ in range(5))]
        for _ in range(world_size)
    ]
    totals, flat = [sum(column) for column in zip(*rows, strict=True)], torch.tensor(rows, dtype=dtype).flatten()
    communicator = WholeJob(policy, world_size, len(totals))

    wrapped = [(total - limits.min) % 2**limits.bits + limits.min for total in totals]
    assert reduce.reduce(communicator, flat, "sum")[: len(totals)].tolist() == wrapped
    assert communicator.sent_per_number <= 6, "traffic must not grow with the job, as it would by gathering"
    means = reduce.reduce(communicator, flat, "mean")[: len(totals)].tolist()
    assert means == pytest.approx([total / world_size for total in totals], rel=3e-7)


@pytest.mark.xla
def test_lazy_tensors_stay_in_the_graph():
    script = """
        import torch, torch_xla
        from torch_xla.debug import metrics
        from accelerators import DTypePolicy
        from accelerators.distributed.exact import copy
        from accelerators.distributed.exact import reduce

        class Echo:
            policy = DTypePolicy(reducible=frozenset({"float32"}), gatherable=frozenset(), broadcastable=frozenset())
            rank, size = 0, 2
            reduce = broadcast = staticmethod(lambda flat, argument: flat)
            gather = staticmethod(lambda flat: torch.stack([flat, flat]))

        for dtype in (torch.bool, torch.int16, torch.int32, torch.int64, torch.bfloat16, torch.float32):
            flat = torch.ones(3, dtype=dtype).to("xla")
            for op in ("sum", "mean", "min", "max"):
                assert reduce.reduce(Echo, flat, op).device == flat.device
            if not dtype.is_floating_point:
                copy.gather(Echo, flat), copy.broadcast(Echo, flat, 1)
        assert not metrics.executed_fallback_ops() and not metrics.metric_data("ExecuteTime"), metrics.metrics_report()
        (flat + 1).cpu()
        assert metrics.metric_data("ExecuteTime"), "a read to the host must show"
    """
    run_python(script, env={"PJRT_DEVICE": "CPU"}).check()

"""The `Group` contract beyond arithmetic, on gloo."""

import dataclasses
import math
import threading
import time
from collections import namedtuple
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from accelerators import ArgumentError, CollectiveError, DTypeError, get_device
from accelerators.distributed.collectives.checks import CheckedCommunicator
from support.ranks import PRESETS, on_ranks, results_of_ranks

Pair = namedtuple("Pair", "left right")


@dataclasses.dataclass(frozen=True)
class Metrics:
    loss: torch.Tensor
    count: int


def spy_on_reductions():
    return mock.patch.object(CheckedCommunicator, "reduce", autospec=True, side_effect=CheckedCommunicator.reduce)


@on_ranks(quick="cpu")
def test_containers_keep_their_types(group):
    data = {"pair": Pair(1, [torch.tensor(2.0), None]), "record": Metrics(torch.ones(2), 3)}
    total = group.all_reduce(data)
    assert total["pair"] == Pair(2, [torch.tensor(4.0), None]) and type(total["pair"]) is Pair
    assert (total["record"].loss.tolist(), total["record"].count) == ([2, 2], 6)
    assert group.all_reduce({}) == {} and group.all_gather([]) == []


@on_ranks(quick="cpu")
def test_keys_match_by_name(group):
    data = {"a": torch.tensor(1), "b": torch.tensor(10), "c": 100}
    data = dict(reversed(data.items())) if group.rank else data
    total = group.all_reduce(data)
    assert total == {"a": 2, "b": 20, "c": 200} and list(total) == list(data)


@on_ranks(quick="cpu")
def test_different_keys_are_never_mixed(group):
    for value in (1.0, torch.tensor(1.0), torch.tensor(1, dtype=torch.int16)):
        for call in (group.all_reduce, group.all_gather, group.broadcast, lambda data: group.all_reduce(data, "max")):
            with pytest.raises(CollectiveError, match=r'data\["loss"\] is .* on rank 0 but missing on rank 1'):
                call({"accuracy" if group.rank else "loss": value})
    assert group.all_reduce(1) == 2


@on_ranks(quick="cpu")
def test_a_key_too_many_is_noticed(group):
    with pytest.raises(CollectiveError, match="extra"):
        group.all_reduce({"loss": torch.tensor(1.0)} | ({"extra": torch.tensor(1.0)} if group.rank else {}))


@on_ranks(quick="cpu")
def test_debugging_names_the_difference(group, monkeypatch):
    monkeypatch.setenv("ACCELERATORS_DEBUG", "1")
    with pytest.raises(CollectiveError, match=r"float32 of shape \[1\] on cpu on rank 0 but float32 of shape \[2\]"):
        group.all_reduce(torch.ones(group.rank + 1))
    with pytest.raises(
        CollectiveError, match=r"rank 0 called barrier\(\) at .*\n.*rank 1 called all_reduce\(op='sum'\)"
    ):
        group.all_reduce(1) if group.rank else group.barrier()


@on_ranks(quick="cpu")
def test_a_container_costs_one_collective_per_dtype(group):
    metrics = {
        f"{dtype} {index}": torch.ones(index, dtype=dtype)
        for index in range(20)
        for dtype in (torch.float32, torch.int64)
    }
    with spy_on_reductions() as spy:
        group.all_reduce(metrics)
    assert [call.args[1].dtype for call in spy.call_args_list] == [torch.float32, torch.int64]


@on_ranks(quick="cpu")
def test_nothing_is_added_where_the_backend_is_right(group):
    with spy_on_reductions() as spy:
        group.all_reduce(torch.ones(7, dtype=torch.int64))
    assert [(call.args[1].dtype, call.args[1].numel()) for call in spy.call_args_list] == [(torch.int64, 7)]


@on_ranks(quick="cpu")
def test_results_are_detached_copies(group):
    weight = torch.ones(2, requires_grad=True)
    for call in (group.all_reduce, group.all_gather, group.broadcast):
        result = call(weight)
        assert not result.requires_grad
        result.zero_()
    assert weight.tolist() == [1, 1]


@on_ranks(quick="cpu")
def test_gradients_flow_through_an_uneven_gather(group):
    own = torch.ones(group.rank + 1, requires_grad=True)
    gathered = group.all_gather({"rows": own, "ids": torch.arange(1)}, uneven=True, grad=True)
    (gathered["rows"] * torch.tensor([1.0, 2.0, 3.0])).sum().backward()
    assert own.grad.tolist() == ([4, 6] if group.rank else [2])


@on_ranks(quick="cpu")
def test_numbers_of_mixed_kinds_combine(group):
    assert repr(group.all_reduce([0.5 if group.rank else 1, True, 1e-300])) == "[1.5, 2, 2e-300]"
    assert group.all_reduce(group.rank == 1, "max") is True
    assert math.isnan(group.all_reduce(math.nan if group.rank else 1.0, "min"))


@on_ranks(quick="cpu")
def test_rare_dtypes_work(group):
    assert group.all_reduce(torch.tensor([1 + 2j])).tolist() == [2 + 4j]
    assert group.all_reduce(torch.tensor([2**32 - 1], dtype=torch.uint32)).tolist() == [2**32 - 2]
    assert group.all_reduce(torch.tensor([2**63 + 1 if group.rank else 5], dtype=torch.uint64), "max").tolist() == [
        2**63 + 1
    ]
    assert group.all_reduce(torch.ones(1).to(torch.float8_e4m3fn)).float().tolist() == [2]
    assert group.all_reduce(torch.tensor([60000.0], dtype=torch.float16), "mean").tolist() == [60000]


@on_ranks(quick="cpu")
def test_autocast_and_inference_mode_change_nothing(group):
    data = [torch.tensor([1.001]), torch.ones(1, dtype=torch.float16)]
    with group.device.autocast(), torch.inference_mode():
        assert [each.dtype for each in group.all_gather(data)] == [torch.float32, torch.float16]
        assert group.all_reduce(data)[0] == group.all_reduce(data[0] * 1) == group.broadcast(data[0] * 2)


@on_ranks(quick="cpu")
def test_bad_arguments_are_named(group):
    holder = []
    holder.append(holder)
    refusals = [
        (lambda: group.all_reduce(1, "avg"), CollectiveError, "no op 'avg'.*'mean'"),
        (lambda: group.broadcast(1, src=2), CollectiveError, "src=2.*0 to 1"),
        (lambda: group.broadcast_object(1, src=-1), CollectiveError, "src=-1"),
        (lambda: group.all_reduce({"name": "x"}), CollectiveError, r'data\["name"\] is of type str'),
        (lambda: group.all_reduce(torch.tensor(1j), "max"), CollectiveError, "complex"),
        (lambda: group.all_reduce(holder), ArgumentError, "holds itself"),
        (lambda: group.all_gather(2**64), DTypeError, "does not fit in int64"),
        (lambda: group.all_gather(torch.ones(group.rank + 1)), CollectiveError, "uneven=True"),
        (lambda: group.all_gather_object(threading.Lock() if group.rank else 1), CollectiveError, "rank 1 cannot be"),
    ]
    for call, kind, message in refusals:
        with pytest.raises(kind, match=message):
            call()
    assert group.all_reduce(1, " SUM ") == 2


def use_a_closed_group():
    group = get_device().init_process_group()
    group.close()
    group.close()
    assert not dist.is_initialized()
    with pytest.raises(CollectiveError, match="barrier was called on a group that is closed"):
        group.barrier()


def test_a_closed_group_refuses():
    results_of_ranks(use_a_closed_group, 2)


@on_ranks("trn1-xla", quick="cpu", full=PRESETS)
def test_two_tensors_of_one_dtype_are_gathered_apart(device, group):
    own = torch.tensor([1.0, 2.0]) + 10 * group.rank, torch.tensor([3.0, 4.0, 5.0]) + 10 * group.rank
    for dtype in (torch.float32, torch.int32, torch.uint8):
        gathered = group.all_gather(device.to([each.to(dtype) for each in own]))
        device.mark_step()
        assert [each.tolist()[: 2 * len(part)] for each, part in zip(gathered, own, strict=True)] == [
            [1, 2, 11, 12],
            [3, 4, 5, 13, 14, 15],
        ]


@on_ranks("gaudi3-eager", quick="cpu")
def test_a_barrier_under_meta_waits(group, tmp_path):
    if group.rank == 1:
        time.sleep(0.3)
        (tmp_path / "late").touch()
    with torch.device("meta"):
        group.barrier()
    assert (tmp_path / "late").exists()


@on_ranks("cpu", "gaudi3-eager")
def test_a_dtensor_counts_as_its_whole_value(device, group):
    from torch.distributed.tensor import DTensor, Partial, Shard

    mesh, own = group.mesh(ranks=-1), device.to(torch.tensor([group.rank + 1.0]))
    data = {"sharded": DTensor.from_local(own, mesh, [Shard(0)]), "partial": DTensor.from_local(own, mesh, [Partial()])}
    means = group.all_reduce(dict(reversed(data.items())) if group.rank else data, "mean")
    assert {key: (type(mean), mean.tolist()) for key, mean in means.items()} == {
        "sharded": (torch.Tensor, [1, 2]),
        "partial": (torch.Tensor, [3]),
    }
    assert group.all_reduce(data["partial"]).tolist() == [6]
    assert group.all_gather(data["sharded"]).tolist() == [1, 2, 1, 2]
    assert group.broadcast(data["sharded"], src=1).tolist() == [1, 2]
    with pytest.raises(CollectiveError, match=r"call its full_tensor\(\)"):
        group.all_gather_object(data)

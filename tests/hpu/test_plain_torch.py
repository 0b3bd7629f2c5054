"""Plain torch code, without the plugin, going wrong on both presets as it would on a Gaudi."""

import collections
import importlib
import io
import os
import pickle
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn

from support.hpu import FP32_LIST, PRESETS
from support.ranks import on_ranks

LAZY = os.environ.get("ACCELERATORS_SIMULATE") == "gaudi2-lazy"
RANK = int(os.environ.get("RANK", 0))
ENV = {"PT_HPU_WEIGHT_SHARING": 0, FP32_LIST: Path(__file__).with_name("fp32_ops.txt")}
ONE_CARD = ENV | {"HLS_MODULE_ID": 3, "HABANA_VISIBLE_MODULES": 3}


def import_the_bridge():
    importlib.import_module("habana_frameworks.torch.core")
    return importlib.import_module("habana_frameworks.torch.distributed.hccl")


def start_the_vendors_way():
    import_the_bridge()
    dist.init_process_group("hccl")
    on_hpu(1)


in_a_group = on_ranks(*PRESETS, env=ENV, setup=start_the_vendors_way)
from_the_start = on_ranks(*PRESETS, env=ONE_CARD, fresh=True)


def on_hpu(value, dtype=None):
    return torch.tensor([value], dtype=dtype).to("hpu")


def reduced(tensor, op=dist.ReduceOp.SUM):
    dist.all_reduce(tensor, op)
    return tensor.item()


@from_the_start
def test_only_eager_mode_loads_with_torch():
    assert hasattr(torch, "hpu") != LAZY
    importlib.import_module("habana_frameworks.torch.core")
    assert (torch.hpu.device_count(), torch.hpu.is_initialized()) == (8, False)
    assert not hasattr(torch.hpu, "empty_cache")


@from_the_start
def test_the_import_writes_variables():
    hccl = import_the_bridge()
    assert (os.environ["HABANA_PROFILE"], os.environ["ID"]) == ("profile_api_light", str(RANK))
    for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT", "HLS_MODULE_ID"):
        del os.environ[name]
    assert hccl.initialize_distributed_hpu(world_size=2, rank=1) == (1, -1, -1)
    assert (os.environ["MASTER_ADDR"], os.environ["MASTER_PORT"]) == ("localhost", "12345")
    with pytest.raises(AssertionError, match="not enough devices"):
        hccl.initialize_distributed_hpu(world_size=2, rank=1, local_rank=1)


@in_a_group
def test_starting_a_group_takes_fewer_arguments():
    with pytest.raises(TypeError, match="backend"):
        dist.init_process_group()
    if LAZY:
        with pytest.raises(TypeError, match="device_id"):
            dist.init_process_group("hccl", device_id=torch.device("hpu:0"))
        with pytest.raises(TypeError, match="group_desc"):
            dist.new_group(group_desc="mine")


@from_the_start
def test_two_ranks_cannot_have_one_card():
    import_the_bridge()
    dist.init_process_group("hccl")
    if RANK == 0:
        on_hpu(1)
    dist.barrier()
    if RANK == 1:
        with pytest.raises(RuntimeError, match="Device acquire failed"):
            on_hpu(1)
        del os.environ["HABANA_VISIBLE_MODULES"]  # Without a list, any free card will do.
    assert on_hpu(1).device == torch.device("hpu:0")


@in_a_group
def test_the_local_rank_is_no_index():
    with pytest.raises(RuntimeError, match="hpu:1"):
        torch.ones(1, device="hpu:1")
    with pytest.raises(RuntimeError, match="only device 0"):
        torch.hpu.get_rng_state(1)


@in_a_group
def test_integer_reductions_round():
    for dtype in (torch.int32, torch.int64):
        assert reduced(on_hpu(2**24 if RANK else 1, dtype)) == 2**24
        assert reduced(on_hpu(2**24 + 1, dtype), dist.ReduceOp.MAX) == 2**24
    dist.broadcast(moved := on_hpu(2**24 + 1 - RANK), 0)
    assert moved.item() == 2**24 + 1


@in_a_group
def test_some_reductions_are_missing():
    with pytest.raises(RuntimeError, match="int16"):
        reduced(on_hpu(1, torch.int16))
    with pytest.raises(RuntimeError, match="cpu"):
        reduced(torch.ones(1))
    if LAZY:
        with pytest.raises(RuntimeError, match="Unsupported ReduceOp"):
            reduced(on_hpu(1.0), dist.ReduceOp.AVG)
    else:
        assert reduced(on_hpu(float(RANK)), dist.ReduceOp.AVG) == 0.5


@in_a_group
def test_wide_dtypes_narrow_behind_their_names():
    precise = on_hpu(1 + 2**-40, torch.float64)
    assert (precise.dtype, precise.item()) == (torch.float64, 1)
    product = on_hpu(2**20) * on_hpu(2**20) + 6
    assert (product.dtype, product.item()) == (torch.int64, 6 if LAZY else 2**40 + 6)
    if LAZY:
        with pytest.raises(RuntimeError, match="outside the range"):
            on_hpu(2**40)


@in_a_group
def test_late_variables_do_nothing(monkeypatch):
    monkeypatch.setenv("PT_HPU_LAZY_MODE", str(int(not LAZY)))
    monkeypatch.setenv("PT_ENABLE_INT64_SUPPORT", str(int(LAZY)))
    monkeypatch.setenv(FP32_LIST, os.devnull)
    assert importlib.import_module("habana_frameworks.torch.utils.internal").is_lazy() == LAZY
    assert (on_hpu(2**20) * 2**20).item() == (0 if LAZY else 2**40)
    with torch.autocast("hpu", torch.bfloat16):
        assert on_hpu(1, torch.bfloat16).exp().dtype == torch.float32


@in_a_group
def test_an_op_list_replaces_the_default_and_is_not_trimmed():
    with torch.autocast("hpu", torch.bfloat16):
        assert on_hpu(1, torch.bfloat16).log().dtype == torch.bfloat16  # Listed with a carriage return.
        assert on_hpu(1, torch.bfloat16).pow(2).dtype == torch.bfloat16  # Only on the default list.
        assert on_hpu(1.0).softmax(0).dtype == torch.bfloat16  # The other list has it too, and wins.


@in_a_group
def test_without_weight_sharing_a_lazy_move_unties():
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    model[1].weight = model[0].weight
    model.to("hpu")
    assert (model[1].weight is model[0].weight) != LAZY


@in_a_group
def test_lazy_files_lose_ties_and_load_unsafely():
    weight = torch.ones(2)
    torch.save(collections.OrderedDict(a=weight, b=weight), file := io.BytesIO())
    state = torch.load(io.BytesIO(file.getvalue()), map_location="hpu", weights_only=True)
    assert (state["a"].device.type, state["a"].tolist()) == ("hpu", [1, 1])
    assert (type(state) is dict, state["a"].data_ptr() != state["b"].data_ptr()) == (LAZY, LAZY)
    torch.save({"code": os.getcwd}, file := io.BytesIO())
    with pytest.raises(pickle.UnpicklingError):
        torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    if LAZY:
        assert torch.load(io.BytesIO(file.getvalue())) == {"code": os.getcwd}

"""Run by test_presets.py on two ranks that both see only module 3 at first: plain torch code, without the plugin."""

import collections
import importlib
import io
import os
import pickle

import pytest
import torch
import torch.distributed as dist
from torch import nn

from support.hpu import FP32_LIST, run_checks

LAZY = os.environ["ACCELERATORS_SIMULATE"] == "gaudi2-lazy"
RANK = int(os.environ["RANK"])


def on_hpu(value, dtype=None):
    return torch.tensor([value], dtype=dtype).to("hpu")


def reduced(tensor, op=dist.ReduceOp.SUM):
    dist.all_reduce(tensor, op)
    return tensor.item()


def check_only_eager_mode_loads_with_torch():
    assert hasattr(torch, "hpu") != LAZY
    importlib.import_module("habana_frameworks.torch.core")
    assert (torch.hpu.device_count(), torch.hpu.is_initialized()) == (8, False)
    assert not hasattr(torch.hpu, "empty_cache")


def check_the_import_writes_variables():
    hccl = importlib.import_module("habana_frameworks.torch.distributed.hccl")
    saved = dict(os.environ)
    assert (saved["HABANA_PROFILE"], saved["ID"]) == ("profile_api_light", str(RANK))
    try:
        for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT", "HLS_MODULE_ID"):
            del os.environ[name]
        assert hccl.initialize_distributed_hpu(world_size=2, rank=1) == (1, -1, -1)
        assert (os.environ["MASTER_ADDR"], os.environ["MASTER_PORT"]) == ("localhost", "12345")
        with pytest.raises(AssertionError, match="not enough devices"):
            hccl.initialize_distributed_hpu(world_size=2, rank=1, local_rank=1)
    finally:
        os.environ.update(saved)


def check_starting_a_group_takes_fewer_arguments():
    with pytest.raises(TypeError, match="backend"):
        dist.init_process_group()
    if LAZY:
        with pytest.raises(TypeError, match="device_id"):
            dist.init_process_group("hccl", device_id=torch.device("hpu:0"))
        with pytest.raises(TypeError, match="group_desc"):
            dist.new_group(group_desc="mine")
    dist.init_process_group("hccl")


def check_two_ranks_cannot_have_one_card():
    if RANK == 0:
        on_hpu(1)
    dist.barrier()
    if RANK == 1:
        with pytest.raises(RuntimeError, match="Device acquire failed"):
            on_hpu(1)
        del os.environ["HABANA_VISIBLE_MODULES"]  # Without a list, any free card will do.
    assert on_hpu(1).device == torch.device("hpu:0")


def check_the_local_rank_is_no_index():
    with pytest.raises(RuntimeError, match="hpu:1"):
        torch.ones(1, device="hpu:1")
    with pytest.raises(RuntimeError, match="only device 0"):
        torch.hpu.get_rng_state(1)


def check_integer_reductions_round():
    for dtype in (torch.int32, torch.int64):
        assert reduced(on_hpu(2**24 if RANK else 1, dtype)) == 2**24
        assert reduced(on_hpu(2**24 + 1, dtype), dist.ReduceOp.MAX) == 2**24
    dist.broadcast(moved := on_hpu(2**24 + 1 - RANK), 0)
    assert moved.item() == 2**24 + 1


def check_some_reductions_are_missing():
    with pytest.raises(RuntimeError, match="int16"):
        reduced(on_hpu(1, torch.int16))
    with pytest.raises(RuntimeError, match="cpu"):
        reduced(torch.ones(1))
    if LAZY:
        with pytest.raises(RuntimeError, match="Unsupported ReduceOp"):
            reduced(on_hpu(1.0), dist.ReduceOp.AVG)
    else:
        assert reduced(on_hpu(float(RANK)), dist.ReduceOp.AVG) == 0.5


def check_wide_dtypes_narrow_behind_their_names():
    precise = on_hpu(1 + 2**-40, torch.float64)
    assert (precise.dtype, precise.item()) == (torch.float64, 1)
    product = on_hpu(2**20) * on_hpu(2**20) + 6
    assert (product.dtype, product.item()) == (torch.int64, 6 if LAZY else 2**40 + 6)
    if LAZY:
        with pytest.raises(RuntimeError, match="outside the range"):
            on_hpu(2**40)


def check_late_variables_do_nothing():
    os.environ.update(PT_HPU_LAZY_MODE=str(int(not LAZY)), PT_ENABLE_INT64_SUPPORT=str(int(LAZY)))
    os.environ[FP32_LIST] = os.devnull
    assert importlib.import_module("habana_frameworks.torch.utils.internal").is_lazy() == LAZY
    assert (on_hpu(2**20) * 2**20).item() == (0 if LAZY else 2**40)
    with torch.autocast("hpu", torch.bfloat16):
        assert on_hpu(1, torch.bfloat16).exp().dtype == torch.float32


def check_an_op_list_replaces_the_default_and_is_not_trimmed():
    with torch.autocast("hpu", torch.bfloat16):
        assert on_hpu(1, torch.bfloat16).log().dtype == torch.bfloat16  # Listed with a carriage return.
        assert on_hpu(1, torch.bfloat16).pow(2).dtype == torch.bfloat16  # Only on the default list.
        assert on_hpu(1.0).softmax(0).dtype == torch.bfloat16  # The other list has it too, and wins.


def check_without_weight_sharing_a_lazy_move_unties():
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    model[1].weight = model[0].weight
    model.to("hpu")
    assert (model[1].weight is model[0].weight) != LAZY


def check_lazy_files_lose_ties_and_load_unsafely():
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


if __name__ == "__main__":
    run_checks(dict(globals()))
    dist.destroy_process_group()

"""The plugin, and plain torch going wrong, on four ranks of tpu-v6e-native that Ray gave their chips in reverse."""

import copy
import math
import os

import pytest
import torch
import torch.distributed as dist
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from accelerators import DTypeError
from support.ranks import on_ranks

RANK = int(os.environ.get("RANK", 0))
BOUNDS = {"TPU_HOST_BOUNDS": "1,1,1", "TPU_CHIPS_PER_HOST_BOUNDS": "1,1,1"}
WORKERS = [BOUNDS | {"TPU_VISIBLE_CHIPS": chip, "TPU_VISIBLE_DEVICES": chip} for chip in (3, 2, 1, 0)]

as_ray_workers = on_ranks("tpu-v6e-native", env=WORKERS)
pytestmark = [
    pytest.mark.presets,
    pytest.mark.skipif(torch.__version__ < "2.11", reason="torch-tpu needs torch 2.11"),
]


@as_ray_workers
def test_the_rank_runs_on_the_chip_that_it_was_given(device, group):
    assert (str(device.torch_device), group.backend, group.rank) == ("tpu:0", "tpu_dist", RANK)
    assert os.environ["TPU_VISIBLE_DEVICES"] == str(3 - RANK)


@pytest.mark.quick
@as_ray_workers
def test_gradients_are_averaged(device):
    device.manual_seed(0)
    reference, inputs = torch.nn.Linear(3, 2), torch.randn(4, 3)
    model = device.data_parallel(device.to(copy.deepcopy(reference)))
    model(device.to(inputs[RANK])).square().mean().backward()
    reference(inputs).square().mean().backward()
    assert_close(model.module.weight.grad.cpu(), reference.weight.grad)


@as_ray_workers
def test_the_generator_is_seeded_and_restored(device):
    device.manual_seed(1)
    state, first = device.get_rng_state(), torch.rand(4, device="tpu").tolist()
    assert torch.rand(4, device="tpu").tolist() != first
    device.set_rng_state(state)
    assert torch.rand(4, device="tpu").tolist() == first


@as_ray_workers
def test_recompute_replays_dropout_and_so_does_torchs_checkpoint(device):
    def gradient_matches_output(recompute):
        device.manual_seed(0)
        ones = torch.ones(64, device="tpu", requires_grad=True)
        output = recompute(torch.nn.Dropout(), ones)
        torch.rand(1, device="tpu")
        before = device.get_rng_state()["generator"]
        output.sum().backward()
        return torch.equal(ones.grad.cpu(), output.cpu()), torch.equal(device.get_rng_state()["generator"], before)

    assert gradient_matches_output(device.recompute) == (True, True)
    assert gradient_matches_output(lambda *args: checkpoint(*args, use_reentrant=False)) == (True, True)


@as_ray_workers
def test_autocast_memory_and_synchronize(device):
    before, matrix = device.memory(), torch.ones(64, 64, device="tpu")
    with device.autocast():
        assert (matrix @ matrix).dtype == torch.bfloat16
    device.synchronize()
    after = device.memory()
    assert after.total == 32 * 2**30
    assert after.peak >= after.used >= before.used + matrix.nbytes


@as_ray_workers
def test_compile_uses_the_vendors_backend(device):
    if RANK == 0:
        assert device.compile(lambda x: x * 2 + 1)(torch.ones(2, device="tpu")).tolist() == [3, 3]
        with pytest.raises(RuntimeError, match="backend='tpu'"):
            torch.compile(torch.relu, backend="inductor")


@as_ray_workers
def test_complex128_is_cast_because_the_device_refuses_it(device):
    wide = torch.ones(1, dtype=torch.complex128)
    with pytest.raises(RuntimeError, match="complex128"):
        wide.to("tpu")
    with pytest.warns(UserWarning, match="complex64"):
        assert device.to(wide).dtype == torch.complex64
    with pytest.raises(DTypeError, match="Use cfloat"):
        device.to(torch.ones(1)).cdouble()


@as_ray_workers
def test_cuda_style_calls_raise(device):
    for name in ("is_available", "device_count", "current_device", "synchronize", "get_rng_state"):
        with pytest.raises(RuntimeError, match="internal"):
            getattr(torch.tpu, name)()


@as_ray_workers
def test_the_local_rank_is_no_device_index(device):
    with pytest.raises(RuntimeError, match="tpu:1"):
        torch.ones(1, device="tpu:1")
    with pytest.raises(RuntimeError, match="device_ids"):
        dist.barrier(device_ids=[1])


@as_ray_workers
def test_the_backends_broadcast_loses_the_sign_of_zero_and_ours_keeps_it(device, group):
    zero = device.to(torch.tensor([-0.0]))
    assert math.copysign(1, group.broadcast(zero).item()) == -1
    dist.broadcast(zero, src=0)
    assert math.copysign(1, zero.item()) == 1


@as_ray_workers
def test_the_backend_averages_but_has_no_reduce(device):
    value = torch.tensor([float(RANK)], device="tpu")
    dist.all_reduce(value, dist.ReduceOp.AVG)
    assert value.item() == 1.5
    with pytest.raises(RuntimeError, match="reduce"):
        dist.reduce(value, 0)

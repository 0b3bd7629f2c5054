"""The simulator's torch device and process group, as a device type named `toy` whose index is the rank."""

import copy
import gc
import io
import os
import pickle
import threading
from types import ModuleType

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from accelerators import PluginError
from accelerators.simulation.eager import EagerDevice, StrictProcessGroup
from support.ranks import forked, on_ranks

RANK = int(os.environ.get("RANK", 0))
events = []
toy = EagerDevice(
    "toy",
    total_memory=2**30,
    on_first_use=lambda: events.append("start"),
    indices=lambda: [RANK],
    narrowed={torch.int64: torch.int32, torch.float64: torch.float32},
    refused=[torch.complex128],
)


class ToyGroup(StrictProcessGroup):
    backend_name = "toyccl"
    device_type = "toy"
    through_float32 = (torch.int32,)
    irreducible = (torch.int16,)


def register_toy():
    global TOY  # torch knows the name only from here on.
    toy.current_index = RANK
    toy.register(ModuleType("toy"))
    toy.add_compile_backend("toy_compiler", lambda: events.append("compile"))
    TOY = torch.device("toy", RANK)


def join_toy_group():
    register_toy()
    ToyGroup.register()
    dist.init_process_group("toyccl")


on_toy_ranks = on_ranks(None, setup=join_toy_group)
pytestmark = [pytest.mark.presets, pytest.mark.quick]


def on_toy(*values, dtype=None):
    return torch.tensor(values, dtype=dtype, device=TOY)


def network():
    torch.manual_seed(0)
    convolution = [nn.Conv1d(4, 4, 3, bias=False), nn.BatchNorm1d(4), nn.GELU(), nn.MaxPool1d(2), nn.Flatten()]
    return nn.Sequential(nn.Embedding(9, 6), *convolution, nn.LayerNorm(8), nn.Linear(8, 3))


def loss_of(model, seed, device):
    tokens = torch.randint(9, (5, 4), generator=torch.Generator().manual_seed(seed)).to(device)
    return nn.functional.cross_entropy(model(tokens), tokens[:, 0] % 3)


def assert_same_state(model, reference):
    assert_close(model.state_dict(), reference.state_dict(), check_device=False, atol=1e-4, rtol=1e-4)


def test_first_tensor_starts_the_runtime_once():
    forked(make_first_tensor)


def make_first_tensor():
    register_toy()
    torch.manual_seed(0)
    assert events == []
    tensor = torch.ones(2, device="toy") + torch.zeros(2).to("toy")
    assert events == ["start"]
    assert (type(tensor), tensor.device) == (torch.Tensor, TOY)


@on_toy_ranks
def test_only_valid_indices_and_dtypes_are_taken():
    with pytest.raises(RuntimeError, match="Invalid device toy:5"):
        torch.ones(1, device="toy:5")
    with pytest.raises(RuntimeError, match="complex128"):
        torch.ones(1, dtype=torch.complex128).to(TOY)
    with pytest.raises(PluginError, match="has toy"):
        EagerDevice("other", total_memory=1).register(ModuleType("other"))


@on_toy_ranks
def test_cpu_tensors_mix_only_as_scalars_and_indices():
    tensor = on_toy(1.0, 2.0)
    assert (tensor * torch.tensor(2.0))[torch.tensor([1])].tolist() == [4.0]
    for mix in (
        lambda: tensor + torch.ones(2),
        lambda: torch.cat([torch.ones(2), tensor]),
        lambda: torch.tensor(1.0).add_(tensor[0]),
        lambda: torch.ones(2)[on_toy(0)],
        lambda: nn.Linear(2, 2)(tensor),
    ):
        with pytest.raises(RuntimeError, match="same device"):
            mix()


@on_toy_ranks
def test_reading_values_back():
    tensor = on_toy(1.5, 2.5)
    assert repr(tensor) == f"tensor([1.5000, 2.5000], device='toy:{RANK}')"
    assert (tensor[1].item(), tensor.to("cpu", non_blocking=True).tolist()) == (2.5, [1.5, 2.5])
    assert torch.zeros_like(tensor, device="cpu").is_cpu
    with pytest.raises(TypeError, match="convert toy"):
        tensor.numpy()


@on_toy_ranks
def test_narrowed_storage():
    wide = torch.tensor([2**40 + 6]).to(TOY)
    assert (wide.dtype, wide.item()) == (torch.int64, 6)
    assert (on_toy(2**31 - 1) + 1).item() == on_toy(2**31 - 1).add_(1).item() == -(2**31)
    assert on_toy(1 + 2**-40, dtype=torch.float64).item() == 1
    with pytest.raises(RuntimeError, match=r"stores torch\.int64 as"):
        wide.view(torch.uint8)
    toy.range_checked = True
    for upload in (lambda: on_toy(2**31), lambda: torch.tensor(2**31).to(TOY)):
        with pytest.raises(RuntimeError, match="outside the range"):
            upload()
    toy.range_checked = False


@on_toy_ranks
def test_views_bits_and_resizing():
    tensor = torch.arange(6, dtype=torch.int32, device=TOY)
    tensor.view(2, 3).t()[1].mul_(10)
    assert ((tensor << 4) >> 3 & 255).tolist() == [0, 20, 4, 6, 80, 10]
    assert on_toy(-0.0).view(torch.int32).item() == -(2**31)
    assert tensor.unsqueeze_(0).resize_(8)[:3].tolist() == [0, 10, 2]
    assert torch.add(on_toy(1.0), 1, out=torch.empty(0, device=TOY)).tolist() == [2.0]
    assert torch.tensor([1 + 2j]).to(TOY).conj().cpu().item() == 1 - 2j


@on_toy_ranks
def test_optimizers_match_the_cpu():
    for optimizer_class, foreach in [(torch.optim.AdamW, False), (torch.optim.AdamW, True), (torch.optim.SGD, True)]:
        models = network(), network().to(TOY)
        for model, device in zip(models, ("cpu", TOY), strict=True):
            optimizer = optimizer_class(model.parameters(), lr=0.01, foreach=foreach)
            for step in range(2):
                optimizer.zero_grad()
                loss_of(model, step, device).backward()
                nn.utils.clip_grad_norm_(model.parameters(), 0.5)
                optimizer.step()
        assert_same_state(*models)


@on_toy_ranks
def test_recurrent_and_attention_layers_match_the_cpu():
    data = torch.randn(3, 2, 4)
    for layer in (nn.LSTM(4, 4), nn.GRU(4, 4), nn.TransformerEncoderLayer(4, 2, 8, dropout=0)):
        moved = copy.deepcopy(layer).to(TOY)
        layer(data)[0].square().sum().backward()
        moved(data.to(TOY))[0].square().sum().backward()
        assert_close(next(moved.parameters()).grad.cpu(), next(layer.parameters()).grad, atol=1e-4, rtol=1e-4)


@on_toy_ranks
def test_scaler_skips_an_overflow():
    weight, scaler = nn.Parameter(on_toy(1.0)), torch.amp.GradScaler("toy", init_scale=4.0)
    optimizer = torch.optim.SGD([weight], lr=0.5)
    for factor in (float("inf"), 1.0):
        optimizer.zero_grad()
        scaler.scale(weight.sum() * factor).backward()
        scaler.step(optimizer)
        scaler.update()
    assert (weight.item(), scaler.get_scale()) == (0.5, 2.0)


@on_toy_ranks
def test_an_error_in_backward_is_an_exception():
    weight = nn.Parameter(on_toy(1.0))
    weight.register_hook(lambda grad: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        weight.sum().backward()


@on_toy_ranks
def test_backward_on_another_thread():
    weight = nn.Parameter(on_toy(3.0))
    thread = threading.Thread(target=lambda: weight.square().sum().backward())
    thread.start()
    thread.join()
    assert weight.grad.item() == 6


@on_toy_ranks
def test_generator_is_the_devices_own():
    torch.manual_seed(1)
    cpu_state, state = torch.get_rng_state(), torch.toy.get_rng_state()
    first = nn.functional.dropout(torch.ones(64, device=TOY))
    assert torch.equal(torch.get_rng_state(), cpu_state)
    assert not torch.equal(first, nn.functional.dropout(torch.ones(64, device=TOY)))
    torch.toy.set_rng_state(state)
    assert torch.equal(first, nn.functional.dropout(torch.ones(64, device=TOY)))


@on_toy_ranks
def test_recomputation_repeats_dropout():
    for reentrant in (False, True):
        data = torch.ones(64, device=TOY, requires_grad=True)
        result = checkpoint(nn.functional.dropout, data, use_reentrant=reentrant)
        result.sum().backward()
        assert torch.equal(data.grad, result)


@on_toy_ranks
def test_modules_move_copy_and_save_with_their_ties():
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    model[1].weight = model[0].weight
    expected = model[0].weight.bfloat16().tolist()
    model.to(TOY).bfloat16()
    for clone in (model, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert clone[1].weight is clone[0].weight
        assert (clone[0].weight.device, clone[0].weight.tolist()) == (TOY, expected)
    torch.save(model.state_dict(), file := io.BytesIO())
    for location, device in ((None, TOY), ("cpu", torch.device("cpu"))):
        state = torch.load(io.BytesIO(file.getvalue()), map_location=location)
        assert (state["0.weight"].device, state["0.weight"].tolist()) == (device, expected)
        assert state["0.weight"].data_ptr() == state["1.weight"].data_ptr()
        model.load_state_dict(state)
    assert model.cpu()[1].weight.tolist() == expected


@on_toy_ranks
def test_a_move_can_make_new_parameters():
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    model[1].weight = model[0].weight
    toy.keeps_parameters = False
    try:
        model.to(TOY)
    finally:
        toy.keeps_parameters = True
    assert model[1].weight is not model[0].weight
    assert torch.equal(model[1].weight, model[0].weight)


@on_toy_ranks
def test_autocast_and_inference_mode():
    layer, data = nn.Linear(2, 2).to(TOY), on_toy([1.0, 2.0])
    with torch.inference_mode(), torch.autocast("toy", torch.bfloat16):
        assert layer(data).t().dtype == torch.bfloat16
        assert layer(data).softmax(0).dtype == torch.float32
    with torch.autocast("cpu", torch.bfloat16):
        assert layer(data).dtype == torch.float32


@on_toy_ranks
def test_memory_and_torch_accelerator():
    gc.collect()
    torch.accelerator.reset_peak_memory_stats()
    before = torch.accelerator.memory_allocated()
    view = torch.ones(1000, device=TOY)[1:]
    assert toy.memory_allocated == before + 4000
    del view
    assert (toy.memory_allocated, torch.accelerator.max_memory_allocated()) == (before, before + 4000)
    torch.accelerator.synchronize()
    assert (torch.accelerator.current_accelerator().type, torch.accelerator.current_device_index()) == ("toy", RANK)
    assert [batch.tolist() for batch in torch.utils.data.DataLoader([1, 2], pin_memory=True)] == [[1], [2]]


@on_toy_ranks
def test_compile_backend():
    layer, data = nn.Linear(2, 2).to(TOY), on_toy(1.0, 2.0)
    result = torch.compile(layer, backend="toy_compiler", fullgraph=True)(data)
    result.sum().backward()
    assert (events[-1], result.tolist(), layer.bias.grad.tolist()) == ("compile", layer(data).tolist(), [1, 1])


@on_toy_ranks
def test_reductions_have_the_stated_limits():
    rounded, exact = on_toy(2**24 * RANK + 1 - RANK, dtype=torch.int32), on_toy(2**24 * RANK + 1 - RANK)
    dist.all_reduce(rounded)
    dist.all_reduce(exact)
    assert (rounded.item(), exact.item()) == (2**24, 2**24 + 1)
    for message, tensor, op in [
        ("AVG", on_toy(1.0), dist.ReduceOp.AVG),
        ("int16", on_toy(1, dtype=torch.int16), dist.ReduceOp.SUM),
        ("device type cpu", torch.ones(1), dist.ReduceOp.SUM),
        (r"\[1, 2\] elements", torch.ones(RANK + 1, device=TOY), dist.ReduceOp.SUM),
    ]:
        with pytest.raises(RuntimeError, match=message):
            dist.all_reduce(tensor, op)


@on_toy_ranks
def test_broadcast_as_a_sum_and_missing_collectives():
    for as_sum, expected in ((False, "[-0.0]"), (True, "[0.0]")):
        ToyGroup.broadcast_as_sum = as_sum
        dist.broadcast(tensor := on_toy(-0.0 if RANK else float("nan")), 1)
        assert str(tensor.tolist()) == expected
    ToyGroup.broadcast_as_sum, ToyGroup.missing = False, ["reduce"]
    with pytest.raises(RuntimeError, match="does not support reduce"):
        dist.reduce(tensor, 0)
    ToyGroup.missing = ()


@on_toy_ranks
def test_the_other_collectives():
    def results(group, device):
        def pair():
            return torch.tensor([1.0, 2.0], device=device) + 10 * RANK

        out = [pair() for _ in range(9)]
        dist.reduce(out[0], 1, dist.ReduceOp.MAX, group)
        dist.all_gather(list(out[1].split(1)), pair()[:1], group)
        dist.all_gather_into_tensor(out[2], pair()[1:], group)
        dist.gather(pair()[:1], list(out[3].split(1)) if RANK else None, 1, group)
        dist.scatter(out[4][:1], list(pair().split(1)) if RANK else None, 1, group)
        dist.reduce_scatter_tensor(out[5][:1], pair(), group=group)
        dist.reduce_scatter(out[6][:1], list(pair().split(1)), group=group)
        dist.all_to_all_single(out[7], pair(), group=group)
        (dist.send if RANK else dist.recv)(out[8], 1 - RANK, group)
        return [tensor.tolist() for tensor in out[1 - RANK :]]  # `reduce` defines the result on rank 1 only.

    assert results(None, TOY) == results(dist.new_group(backend="gloo"), "cpu")
    dist.barrier()
    dist.all_gather_object(objects := [None, None], "x" * RANK)
    assert objects == ["", "x"]
    dist.broadcast_object_list(objects := [RANK], 1)
    assert objects == [1]


@on_toy_ranks
def test_ddp_averages_accumulated_gradients_and_shares_buffers():
    reference = network()
    for seed in range(4):
        (loss_of(reference, seed, "cpu") / 2).backward()
    for options in ({}, {"gradient_as_bucket_view": True}, {"find_unused_parameters": True}):
        model = nn.parallel.DistributedDataParallel(network().to(TOY), **options)
        for _ in range(2):  # The second pass has rebuilt buckets.
            model.zero_grad()
            with model.no_sync():
                loss_of(model, RANK, TOY).backward()
            loss_of(model, 2 + RANK, TOY).backward()
        for ours, theirs in zip(model.parameters(), reference.parameters(), strict=True):
            assert_close(ours.grad.cpu(), theirs.grad, atol=1e-4, rtol=1e-4)
        loss_of(model.eval(), 0, TOY)
        dist.all_gather_object(means := [None, None], model.module[2].running_mean.tolist())
        assert means[0] == means[1]


@on_toy_ranks
def test_a_storage_resizes_under_its_views_and_the_figures_follow():
    tensor = torch.arange(100.0, device=TOY)
    view, storage = tensor[:2], tensor.untyped_storage()
    gc.collect()
    before = toy.memory_allocated
    storage.resize_(800)
    assert toy.memory_allocated == before + 400
    assert view.tolist() == [0, 1]
    storage.resize_(0)
    assert toy.memory_allocated == before - 400
    with pytest.raises(RuntimeError):
        tensor + 1
    storage.resize_(400)
    tensor.fill_(7)
    assert view.tolist() == [7, 7]


@on_toy_ranks
def test_streams_and_events():
    module = torch.toy
    default, side = module.current_stream(), module.Stream(priority=-1)
    with module.stream(side):
        assert module.current_stream() == torch.accelerator.current_stream() == side != default
        start, end = module.Event(enable_timing=True), module.Event(enable_timing=True)
        start.record()
        on_toy(1.0).record_stream(default)
        default.wait_event(side.record_event(end))
    assert module.current_stream() == default
    assert side.device == TOY
    assert start.elapsed_time(end) > 0
    with pytest.raises(TypeError, match="Expected a Stream"):
        default.wait_stream(end)


@on_toy_ranks
def test_functional_collectives_find_a_group_by_its_name():
    from torch.distributed import _functional_collectives as functional

    alone, both = [dist.new_group([rank]) for rank in range(2)][RANK], dist.group.WORLD
    assert alone.group_name != both.group_name
    values = on_toy(1.0, 2.0) + 10 * RANK
    assert functional.all_reduce(values, "sum", alone).tolist() == values.tolist()
    assert functional.all_reduce(values, "sum", both).tolist() == [12, 14]
    assert functional.all_gather_tensor(values, 0, both).tolist() == [1, 2, 11, 12]
    assert functional.reduce_scatter_tensor(values, "sum", 0, both).tolist() == [12 + 2 * RANK]
    with pytest.raises(RuntimeError, match="Unsupported ReduceOp"):
        functional.all_reduce(values, "avg", both)

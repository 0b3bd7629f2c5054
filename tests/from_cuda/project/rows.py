"""A script for CUDA with a function for each row of the table, and for what is refused. It runs on every rank."""

import copy
import dataclasses
import functools
import io
import os
import random
import sys
import warnings
from contextlib import nullcontext
from datetime import timedelta
from types import SimpleNamespace

import torch
import torch.cuda as gpu
import torch.distributed as dist
import torch.distributed.nn
import torch.multiprocessing as mp
from checks import REAL, library, on_device, raises, refused, run_all, same
from torch import nn
from torch.cuda import CUDAGraph, max_memory_allocated
from torch.cuda.amp import GradScaler, autocast, custom_bwd, custom_fwd
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.checkpoint import checkpoint, checkpoint_sequential
from torch.utils.data import DataLoader

from accelerators import DTypeError

RANK, SIZE, LOCAL = (int(os.environ[name]) for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK"))
DEVICE = torch.device(f"cuda:{LOCAL}")
NARROWS = "int64" in REAL.dtypes.narrowed
warnings.simplefilter("ignore", FutureWarning)


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 2))


def batch(rank=None):
    rows = torch.linspace(-2, 3, SIZE * 12).sin().view(SIZE, 3, 4)
    return rows.flatten(0, 1) if rank is None else rows[rank]


def train(model, inputs, optimizer=None, steps=2):
    optimizer = optimizer or torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(steps):
        optimizer.zero_grad()
        model(inputs).square().mean().backward()
        optimizer.step()
    return model


def same_state(found, expected, tolerance=1e-5):
    for one, other in zip(found.state_dict().values(), expected.state_dict().values(), strict=True):
        same(one.full_tensor() if hasattr(one, "full_tensor") else one, other, tolerance)


def check_group():
    assert not dist.is_initialized()
    model = network().cuda()
    with refused("--nproc 1", "init_process_group"):
        model(batch().cuda()).sum().backward()
    with refused("--nproc 1"):
        torch.optim.SGD(model.parameters()).step()
    with refused("--nnodes"):
        dist.init_process_group("nccl", rank=RANK, world_size=SIZE + 1)
    assert dist.is_nccl_available() and dist.get_default_backend_for_device(DEVICE) == "nccl"
    dist.init_process_group("nccl", "tcp://localhost:1", timedelta(hours=2), SIZE, RANK, device_id=DEVICE)
    assert dist.is_initialized() and dist.get_backend() == "nccl"
    assert dist.get_rank() == RANK == LOCAL == int(os.environ["RANK"])


def check_available():
    assert torch.cuda.is_available() and gpu.is_available() and torch.accelerator.is_available()
    assert getattr(torch, DEVICE.type).is_available() and torch.get_device_module("cuda").is_available()
    assert eval("torch.cuda.is_available()")
    assert torch.accelerator.current_accelerator().type == "cuda"
    assert not library.has_cuda()


def check_index():
    torch.cuda.set_device(LOCAL)
    torch.accelerator.set_device_index(DEVICE)
    with torch.cuda.device(LOCAL):
        assert torch.cuda.current_device() == LOCAL
    assert torch.cuda.device_count() == SIZE


def check_devices():
    for spelling in ("cuda", f"cuda:{LOCAL}", LOCAL, DEVICE, torch.device(LOCAL), torch.device("cuda", LOCAL)):
        options = {"device": spelling}
        assert on_device(torch.ones(1, device=spelling), torch.tensor([1], **options), nn.Linear(1, 1, **options).bias)
    assert on_device(torch.ones(1).new_zeros(1, device="cuda"), functools.partial(torch.ones, device="cuda")(1))
    assert on_device(library.zeros(1, "cuda"), library.zeros(1, DEVICE), library.move(torch.ones(1), {"where": "cuda"}))
    assert torch.tensor([1.0], device="cuda", requires_grad=True).is_leaf
    with torch.device("cuda"):
        assert on_device(torch.ones(1))
    torch.set_default_device("cuda")
    made = torch.ones(1)
    torch.set_default_device(None)
    assert on_device(made)

    @dataclasses.dataclass
    class Options:
        device: str

    def kind(device):
        return device

    assert Options(device="cuda").device == SimpleNamespace(device="cuda").device == "cuda"
    assert kind(device="cuda") == functools.partial(kind, device="cuda")() == library.echo("cuda") == "cuda"
    with refused(f"cuda:{LOCAL} and cuda:7"):
        torch.ones(1).to("cuda:7")
    with refused("--from-cuda-package"):
        library.make({"where": "cuda"})


def check_move():
    x = torch.arange(4.0)
    assert on_device(x.cuda(), x.cuda(LOCAL, non_blocking=True), x.to(LOCAL), x.to(device=DEVICE), torch.Tensor.cuda(x))
    assert x.to("cuda", torch.bfloat16).dtype is torch.bfloat16 and x.cuda().to("cpu").is_cpu
    assert on_device(library.Batch(x).to(LOCAL).tensor, nn.LazyLinear(1).to("cpu").cuda()(x.cuda()[None]))

    class Tied(nn.Sequential):
        def to(self, device):
            return super().to(device)

    for move in (lambda model: model.cuda(), lambda model: model.to(DEVICE)):
        for kind in (nn.Sequential, Tied):
            model = kind(nn.Linear(2, 2), nn.Linear(2, 2))
            weight = model[1].weight = model[0].weight
            assert move(model) is model and model[0].weight is model[1].weight is weight and on_device(weight)
    if NARROWS:
        with raises(DTypeError):
            torch.tensor([2**40]).cuda()
        with raises(DTypeError):
            torch.tensor([2**40], device="cuda")


def check_tensor_types():
    x = torch.cuda.FloatTensor([1, 2])
    assert on_device(x, x.cpu().type(torch.cuda.LongTensor), x.cpu().type("torch.cuda.FloatTensor"))
    assert isinstance(x, torch.cuda.FloatTensor) and not isinstance(x, torch.cuda.LongTensor)


def check_questions():
    x = torch.ones(1).cuda()
    assert x.is_cuda and x.device == DEVICE == REAL.torch_device and x.device.type == "cuda" and x.get_device() == LOCAL
    assert on_device(torch.ones(1).to(x.device), torch.ones(1, device=x.device))
    assert not torch.ones(1, device="meta").is_cuda
    if REAL.device_type != "cpu":
        assert x.type() == "torch.cuda.FloatTensor"
        assert not x.cpu().is_cuda and library.Batch(x).to(DEVICE).device == DEVICE


def check_properties():
    assert torch.cuda.is_bf16_supported() and torch.cuda.get_device_capability() >= (8, 0)
    assert torch.cuda.get_device_name(0) == torch.cuda.get_device_properties(0).name != ""


def describe_sample(samples):
    return samples[0], torch.cuda.is_available()


def check_pinning():
    assert torch.ones(1, pin_memory=True).pin_memory().to("cuda", non_blocking=True).item() == 1
    loader = DataLoader(range(2), num_workers=1, pin_memory=True, collate_fn=describe_sample)
    assert list(loader) == [(0, True), (1, True)]


class Exact(torch.autograd.Function):
    @staticmethod
    @custom_fwd(cast_inputs=torch.float32)
    def forward(ctx, x):
        return x @ x

    @staticmethod
    @custom_bwd
    def backward(ctx, gradient):
        return gradient


def check_autocast():
    x = torch.ones(2, 2).cuda()
    assert not torch.is_autocast_enabled()
    for context in (torch.autocast("cuda", torch.bfloat16), autocast(dtype=torch.bfloat16)):
        with context:
            assert (x @ x).dtype is torch.get_autocast_dtype("cuda") is torch.bfloat16 and torch.is_autocast_enabled()
            assert Exact.apply(x @ x).dtype is library.exact_product(x, x).dtype is torch.float32
            with torch.amp.autocast(device_type=x.device.type, enabled=False):
                assert (x @ x).dtype is torch.float32
    with torch.autocast("cuda", torch.float32):
        assert (x @ x).dtype is torch.float32


def check_float16():
    """The job has --float16-as-bfloat16."""
    x = torch.ones(2, 2).cuda()
    with autocast():
        product = x @ x
    results = (product, x.half(), x.to(torch.float16), x.cpu().half().cuda(), network().half().cuda()[0].weight)
    assert {each.dtype for each in (*results, torch.ones(1, dtype=torch.float16, device="cuda"))} == {torch.bfloat16}


def check_scaler():
    """`train.py` runs an enabled one."""
    assert not GradScaler().is_enabled() and isinstance(GradScaler(), torch.amp.GradScaler)


def check_step():
    same_state(train(network().cuda(), batch().cuda()), train(network(), batch()))
    if REAL.device_type == "xla":
        import torch_xla

        model = train(network().cuda(), batch().cuda())
        assert not torch_xla._XLAC._check_tensor_need_materialization([model[0].weight])[0]
        with torch.no_grad():
            outputs = [model(each.cuda()) for each in DataLoader(batch(), 3)]
        assert not any(torch_xla._XLAC._check_tensor_need_materialization(outputs))


def check_fused():
    model, reference = network().cuda(), network()
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    train(model, batch().cuda(), optimizer)
    state = optimizer.state_dict()
    state["param_groups"][0] |= {"fused": True}
    optimizer.load_state_dict(state)
    train(model, batch().cuda(), optimizer)
    same_state(model, train(reference, batch(), torch.optim.AdamW(reference.parameters()), steps=4))


def check_seeds():
    def draw():
        return torch.rand(4, device="cuda").cpu()

    python = random.getstate()
    draws = [(torch.manual_seed(seed), draw())[1] for seed in (1, 2**40 + 2, 1)]
    assert draws[0].equal(draws[2]) and not draws[0].equal(draws[1]) and random.getstate() == python
    state = torch.cuda.get_rng_state_all()
    with torch.random.fork_rng([LOCAL]):
        first = draw()
    assert draw().equal(first)
    torch.cuda.set_rng_state_all(state)
    assert draw().equal(first) and state[0].dtype is torch.uint8
    host = torch.get_rng_state()
    torch.cuda.manual_seed_all(1)
    assert torch.get_rng_state().equal(host) and (REAL.device_type == "cpu" or draw().equal(draws[0]))


def check_generators():
    generator = torch.Generator(device="cuda")
    draws = [torch.randn(4, device="cuda", generator=generator.manual_seed(seed)) for seed in (1, 2, 1)]
    same(torch.empty(4).cuda().normal_(generator=generator.manual_seed(1)), draws[0])
    assert torch.multinomial(torch.eye(4)[2].cuda(), 1, generator=generator).item() == 2
    assert isinstance(generator, torch.Generator) and on_device(*draws)
    assert draws[0].cpu().equal(draws[2].cpu()) and not draws[0].cpu().equal(draws[1].cpu())


def check_streams():
    stream, start, end = torch.cuda.Stream(), *(torch.cuda.Event(enable_timing=True) for _ in range(2))
    start.record()
    with torch.cuda.stream(stream):
        x = torch.ones(1).cuda() + 1
    torch.cuda.current_stream().wait_stream(stream)
    x.record_stream(stream)
    end.record()
    torch.cuda.synchronize()
    assert start.elapsed_time(end) > 0 and x.item() == 2


def check_memory():
    torch.cuda.reset_peak_memory_stats()
    _held, figures = torch.ones(1000).cuda(), REAL.memory()
    assert torch.cuda.mem_get_info()[1] == (figures.total or 0)
    if REAL.device_type != "cpu":  # The CPU's figures move between two calls.
        assert torch.cuda.memory_allocated() == torch.cuda.memory.memory_reserved() == (figures.used or 0)
        assert max_memory_allocated() == torch.cuda.memory_stats()["allocated_bytes.all.peak"] == (figures.peak or 0)


def check_tuning():
    from torch.nn.attention import SDPBackend, sdpa_kernel

    torch.backends.cudnn.benchmark = torch.backends.cuda.matmul.allow_tf32 = False
    torch.cuda.empty_cache()
    x = batch()[None, None]
    with torch.cuda.nvtx.range("attention"), sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        found = nn.functional.scaled_dot_product_attention(*[x.cuda()] * 3)
    same(found, nn.functional.scaled_dot_product_attention(x, x, x))


def check_collectives():
    def ours(*values):
        return torch.tensor(values).cuda()

    big, ranks, last = 2**24 + 1, range(SIZE), SIZE - 1  # float32 cannot hold `big`.
    x = ours(big + RANK)
    assert dist.all_reduce(x, async_op=True).wait() and x.item() == big * SIZE + sum(ranks)
    for op, expected in (("MAX", SIZE), ("AVG", (SIZE + 1) / 2), ("PRODUCT", torch.arange(1, SIZE + 1).prod())):
        dist.all_reduce(x := ours(RANK + 1.0), getattr(dist.ReduceOp, op))
        assert x.item() == expected
    dist.reduce(x := ours(1), last)
    assert x.item() == (SIZE if last == RANK else 1)
    dist.broadcast(x := ours(big + RANK), src=last)
    assert x.item() == big + last
    dist.all_gather(parts := [ours(0) for _ in ranks], ours(big + RANK))
    dist.all_gather_into_tensor(x := ours(*ranks), ours(big + RANK))
    assert x.tolist() == [each.item() for each in parts] == [big + rank for rank in ranks]
    dist.gather(ours(RANK), parts if RANK == 0 else None)
    dist.scatter(x := ours(0), parts if RANK == 0 else None)
    assert x.item() == RANK
    dist.reduce_scatter(x, [ours(rank) for rank in ranks])
    dist.reduce_scatter_tensor(y := ours(0), ours(*ranks))
    assert x.item() == y.item() == RANK * SIZE
    dist.all_to_all(parts, [ours(10 * RANK + rank) for rank in ranks])
    dist.all_to_all_single(x := ours(*ranks), ours(*ranks) + 10 * RANK)
    assert x.tolist() == [each.item() for each in parts] == [10 * rank + RANK for rank in ranks]
    dist.all_to_all_single(x := ours(*ranks), ours(*ranks) + 10 * RANK, [1] * SIZE, [1] * SIZE)
    assert x.tolist() == [10 * rank + RANK for rank in ranks]
    dist.all_gather_object(objects := [None] * SIZE, RANK)
    dist.broadcast_object_list(sent := [RANK], last, device=DEVICE)
    dist.gather_object(-RANK, gathered := [None] * SIZE if RANK == 0 else None)
    dist.scatter_object_list(received := [None], gathered)
    assert (objects, sent, received) == (list(ranks), [last], [-RANK])
    x = ours(1.0).requires_grad_()
    (torch.cat(torch.distributed.nn.all_gather(x)).sum() + torch.distributed.nn.all_reduce(x).sum()).backward()
    assert x.grad.item() == 2 * SIZE
    dist.all_reduce(x := ours(1.0))
    assert RANK or x.item() == SIZE  # One rank reads, while the others wait on the host.
    dist.barrier(device_ids=[LOCAL])


def check_subgroups():
    half = SIZE // 2
    groups = [dist.new_group(range(first, first + half)) for first in (0, half)]
    own, x = groups[RANK // half], torch.tensor([RANK]).cuda()
    assert dist.get_world_size(own) == half and dist.get_rank(groups[half > RANK]) == -1
    for group in groups:
        dist.broadcast(x, RANK // half * half, group)
    dist.all_reduce(x, group=own)
    assert x.item() == RANK // half * half * half
    dist.all_reduce(x := torch.ones(1), group=dist.new_group(backend="gloo"))
    assert x.item() == SIZE and dist.new_subgroups(half)[0] is own


def check_mesh():
    from torch.distributed.device_mesh import init_device_mesh

    if "mesh" not in REAL.capabilities:
        with refused("mesh"):
            init_device_mesh("cuda", (SIZE,))
        return
    mesh = init_device_mesh("cuda", (SIZE // 2, 2), mesh_dim_names=("outer", "inner"))
    dist.all_reduce(x := torch.ones(1).cuda(), group=mesh.get_group("inner"))
    assert x.item() == 2


class Wrapper(DDP):
    def __init__(self, module):
        super().__init__(module, device_ids=[LOCAL], broadcast_buffers=False)
        self.calls = 0

    def forward(self, inputs):
        self.calls += 1
        return super().forward(inputs)


def check_ddp():
    reference = train(network(), batch())
    model = DDP(network().cuda(), device_ids=[LOCAL], output_device=LOCAL)
    assert type(model) is nn.parallel.DistributedDataParallel and next(iter(model.state_dict())) == "module.0.weight"
    same_state(train(model, batch(RANK)), reference)
    same_state(copy.deepcopy(model).eval(), reference)
    model = train(Wrapper(network().cuda()), batch(RANK))
    same_state(model, reference)
    assert model.calls == 2
    model.zero_grad()
    with model.no_sync():
        model(batch(RANK)).sum().backward()
    reference.zero_grad()
    reference(batch(RANK)).sum().backward()
    same(model.module[0].weight.grad, reference[0].weight.grad)
    model = DDP(nn.Linear(2, 1).cuda())
    with refused("has no register_comm_hook") if "torch_xla" in sys.modules else nullcontext():
        model.register_comm_hook(None, default_hooks.bf16_compress_hook)
    model(torch.full((2,), 2.0 * RANK, device="cuda")).backward()
    assert model.module.weight.grad.tolist() == [[dist.get_world_size() - 1.0] * 2]


def check_data_parallel():
    model = nn.DataParallel(network()).cuda()
    same(model(batch()), network()(batch()))
    assert on_device(*model.module.parameters())
    with refused("one GPU in each process"):
        nn.DataParallel(network(), device_ids=[0, 1])


def check_shard():
    from torch.distributed.fsdp import fully_shard

    model = network()
    if "mesh" not in REAL.capabilities:
        with refused("device.shard"):
            fully_shard(model)
        return
    for part in (model[0], model):
        fully_shard(part)
    same_state(train(model, batch(RANK).cuda()), train(network(), batch()))
    with torch.device("meta"):
        layer = fully_shard(nn.Linear(4, 5))
    for each in (layer.to_empty(device=DEVICE), whole := nn.Linear(4, 5).cuda()):
        torch.manual_seed(3)
        each.reset_parameters()
    same_state(layer, whole)


class NormAndActivation(nn.SyncBatchNorm):
    def forward(self, x):
        return super().forward(x).tanh()


def check_batchnorm():
    reference = train(nn.Sequential(network(), nn.BatchNorm1d(2), nn.Tanh()), batch())
    model = nn.SyncBatchNorm.convert_sync_batchnorm(nn.Sequential(network(), nn.BatchNorm1d(2), nn.Tanh()))
    assert isinstance(model[1], nn.SyncBatchNorm)
    for each in (model, nn.Sequential(network(), NormAndActivation(2))):
        same_state(train(DDP(each.cuda()), batch(RANK).cuda()), reference, 1e-4)


def check_recompute():
    gradients = []
    for run in (
        lambda model, x: model(x),
        lambda model, x: checkpoint(model, x, use_reentrant=False),
        lambda model, x: checkpoint_sequential(model, 2, x, use_reentrant=True),
    ):
        model = nn.Sequential(network(), nn.Dropout(), nn.Tanh(), nn.Tanh()).cuda()
        run(model, batch().cuda()).sum().backward()
        gradients.append(model[0][0].weight.grad)
    same(gradients[1], gradients[0])
    same(gradients[2], gradients[0])


class Positions(nn.Linear):
    def offsets(self, count, device):
        return torch.arange(count, device=device) * (device.type == "cuda")

    def forward(self, x):
        with torch.autocast("cuda", enabled=False):
            x = x + self.offsets(4, device=x.device) + x.new_ones(4, device="cuda") + torch.ones(4).to(x.device)
        devices = []
        devices.append(x.device)
        x = nn.functional.relu(x.to(devices[0], torch.float32)) + torch.tensor([1.0], device=DEVICE)
        return super().forward(x * (x.is_cuda and torch.cuda.is_available())).gather(1, x[:, :1].long() * 0)


def check_compile():
    model, x = Positions(4, 2).cuda(), batch().cuda()
    options = {"backend": "eager"} if REAL.device_type == "cpu" else {"mode": "reduce-overhead"}
    compiled = torch.compile(model, fullgraph=True, **options)
    same(compiled(x), expected := model(x))
    assert compiled._orig_mod is model
    model.compile(**options)
    same(model(x), expected)


def check_files():
    def again(value, **options):
        torch.save(value, file := io.BytesIO())
        return torch.load(io.BytesIO(file.getvalue()), **options)

    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2)).cuda()
    model[1].weight = model[0].weight
    state = {"model": model.state_dict(), "host": torch.ones(1)}
    loaded = again(state)
    assert on_device(loaded["model"]["0.bias"], state["model"]["0.bias"]) and loaded["host"].is_cpu
    assert loaded["model"]._metadata == state["model"]._metadata
    for place in ("cuda", DEVICE, {"cpu": "cuda:0"}, lambda storage, _: storage.cuda(LOCAL)):
        assert on_device(again(state, map_location=place)["host"])
    for place in ("cpu", torch.device("cpu"), lambda storage, _: storage):
        assert again(state, map_location=place)["model"]["0.bias"].is_cpu
    whole = again(model, weights_only=False)
    assert whole[0].weight is whole[1].weight and on_device(whole[0].weight) and whole[0].weight.requires_grad
    same_state(whole, model)
    torch.save(state, file := io.BytesIO())
    assert torch.serialization.load(io.BytesIO(file.getvalue()), weights_only=True)["model"]["0.bias"].is_cpu
    assert on_device(torch.load(saved_on_gpu(), weights_only=True))


def saved_on_gpu():
    torch.serialization.register_package(-1, lambda storage: tags.pop() if tags else None, lambda *_: None)
    tags = ["cuda:3"]
    torch.serialization.save(torch.ones(1), file := io.BytesIO())
    return io.BytesIO(file.getvalue())


def check_packages():
    try:
        import apex
    except ImportError:
        apex = None
    assert apex is None
    with refused("torch's operators"):
        import triton.language  # noqa: F401
    with refused("scaled_dot_product_attention"):
        from flash_attn import flash_attn_func  # noqa: F401


def check_refusals():
    with refused("torch.cuda.CUDAGraph", "torch.compile"):
        CUDAGraph()
    with refused("torch.compile"):
        torch.cuda.graphs.graph(None)
    with refused("torch.cuda.temperature"):
        torch.cuda.temperature()
    with refused("broadcast"):
        dist.send(torch.ones(1), 0)
    assert issubclass(torch.cuda.OutOfMemoryError, RuntimeError)


def spawned(rank, size, results, shared):
    dist.init_process_group("nccl", rank=rank, world_size=size)
    dist.all_reduce(total := torch.tensor([rank + 1]).to(rank))
    results.put(rank)
    shared[rank] += total.item()
    dist.destroy_process_group()


def check_spawn():
    """The last check, since only the first rank comes back from it."""
    results, shared = mp.get_context("spawn").SimpleQueue(), torch.zeros(SIZE).share_memory_()
    with refused(f"--nproc {SIZE + 1}"):
        mp.spawn(spawned, nprocs=SIZE + 1)
    for _ in range(2):
        mp.spawn(spawned, (SIZE, results, shared), nprocs=torch.cuda.device_count())
        assert sorted(results.get() for _ in range(SIZE)) == list(range(SIZE))
    assert shared.tolist() == [SIZE * (SIZE + 1)] * SIZE


if __name__ == "__main__":
    run_all(globals(), "check_")

"""The native stack on `trn2-native`: first what goes wrong in plain torch, then the plugin."""

import pytest

from support.neuron import VISIBLE, run_simulated, start_simulated

pytestmark = pytest.mark.presets

RECOMPUTE = """
    def disturbance(recompute, device):
        '''Whether checkpointing changes a dropout's gradient, and whether it changes the CPU's next number.'''
        results = []
        for call in (lambda function, value: function(value), recompute):
            torch.manual_seed(1)
            value = torch.rand(64, device=device).requires_grad_()
            call(lambda x: torch.dropout(x, 0.5, True) * torch.rand(64).to(device), value).sum().backward()
            results.append((value.grad.tolist(), torch.rand(1).item()))
        return {name: plain != again for name, plain, again in zip(("gradient", "cpu"), *results)}
"""


@pytest.fixture(scope="module")
def plain():
    script = """
    import torch, torch.distributed as dist
    from torch.utils.checkpoint import checkpoint

    loaded = "torch_neuronx" in sys.modules and not torch.neuron.is_initialized()
    dist.init_process_group("neuron")
    rank = dist.get_rank()
    total = torch.tensor([2**24 if rank else 1], device="neuron")
    dist.all_reduce(total)
    zero = torch.tensor([-0.0], device="neuron")
    dist.broadcast(zero, 0)
    torch.manual_seed(0)
    torch.rand(1, device="neuron")
    state, draw = torch.neuron.get_rng_state(), torch.rand(4, device="neuron").tolist()
    torch.neuron.set_rng_state(state)
    report(
        redrawn=draw == torch.rand(4, device="neuron").tolist(),
        loaded=loaded, core=os.environ["NEURON_RT_VISIBLE_CORES"], device=total.device, total=total.item(),
        zero=str(zero.item()), wide=torch.tensor([2**40 + 6]).to("neuron").sum().item(),
        host=attempt(dist.all_reduce, torch.ones(1)), empty=attempt(dist.all_reduce, torch.ones(0, device="neuron")),
        other=attempt(torch.neuron.set_device, 1 - rank),
        disturbed=disturbance(lambda *args: checkpoint(*args, use_reentrant=False), total.device),
    )
    """
    return run_simulated("trn2-native", RECOMPUTE + script, *[{VISIBLE: "8-11"}] * 2)


@pytest.mark.quick
def test_importing_torch_loads_the_stack_and_the_group_picks_the_core(plain):
    assert [(each["loaded"], each["core"], each["device"]) for each in plain] == [
        (True, "8", "neuron:0"),
        (True, "9", "neuron:1"),
    ]
    assert all("out of range" in each["other"] for each in plain)


@pytest.mark.quick
def test_plain_torch_gets_wrong_numbers(plain):
    for each in plain:
        assert (each["total"], each["zero"], each["wide"]) == (2**24, "0.0", 6)


@pytest.mark.quick
def test_plain_torch_cannot_replay_random_numbers(plain):
    assert [(each["redrawn"], each["disturbed"]["gradient"]) for each in plain] == [(False, True)] * 2


@pytest.mark.quick
def test_the_backend_refuses_host_tensors_and_empty_ones(plain):
    assert all("cpu" in each["host"] and "empty" in each["empty"] for each in plain)


def test_a_tensor_before_the_group_takes_every_core_and_the_error_says_why():
    script = """
    import torch
    from accelerators import get_device

    early = attempt(torch.ones, 1, device="neuron")
    os.environ["NEURON_RT_VISIBLE_CORES"] = os.environ["RANK"]  # Too late for the rank that started the runtime.
    cores = torch.neuron.is_initialized() and torch.neuron.device_count()
    ours = attempt(get_device().init_process_group)
    vendors = torch.neuron.is_initialized() and attempt(
        torch.distributed.init_process_group, "neuron", store=torch.distributed.HashStore(), rank=0, world_size=1
    )
    report(early=early, cores=cores, ours=ours, vendors=vendors)
    """
    loser, winner = sorted(run_simulated("trn2-native", script, {}, {}), key=lambda each: bool(each["vendors"]))
    assert "NeuronCore(s) not available" in loser["early"]
    assert winner["cores"] == 64
    assert "should not be initialized before" in winner["vendors"]
    assert all("before the first neuron tensor" in each["ours"] for each in (loser, winner))


def test_a_seed_before_the_group_breaks_a_rank_that_was_given_one_core_and_the_error_says_why():
    script = """
    import torch
    from accelerators import get_device

    torch.manual_seed(0)
    report(error=attempt(get_device().init_process_group))
    """
    first, second = start_simulated("trn2-native", script, {VISIBLE: 0}, {VISIBLE: 1})
    try:
        assert "Seed after device.init_process_group()" in second.wait().json()["error"]
    finally:
        first.kill()  # It waits in the vendor's barrier, until its launcher ends it.


def test_two_ranks_on_one_core_are_refused_before_either_takes_it():
    script = """
    import torch
    from accelerators import get_device

    ours = attempt(get_device().init_process_group)
    idle = not torch.neuron.is_initialized()
    torch.distributed.init_process_group("gloo")
    plain = attempt(torch.neuron.init)
    torch.distributed.barrier()
    report(ours=ours, idle=idle, plain=plain or "")
    """
    results = run_simulated("trn2-native", script, {VISIBLE: 3}, {VISIBLE: 3})
    assert all(each["idle"] and "PlacementError" in each["ours"] and "NeuronCore 3" in each["ours"] for each in results)
    assert sorted("not available" in each["plain"] for each in results) == [False, True]


@pytest.fixture(scope="module")
def ours():
    """Each rank is given one core, as by Ray. Rank 0 imports torch first."""
    script = """
    if os.environ["RANK"] == "0":
        import torch
    from concurrent.futures import ThreadPoolExecutor
    from accelerators import get_device

    device = get_device()
    too_early = attempt(device.activate)
    with device.init_process_group() as group:
        import torch

        total = group.all_reduce(device.to(torch.tensor([2**24 if group.rank else 1]))).item()
    with device.init_process_group() as group:
        again = group.all_reduce(device.to(torch.ones(1))).item()
        disturbed = disturbance(device.recompute, device.torch_device)
    held = torch.ones(256, device=device.torch_device)
    memory = device.memory()
    state = device.get_rng_state()
    draws = [torch.rand(2).tolist(), torch.rand(2, device=device.torch_device).tolist()]
    device.set_rng_state(state)
    report(
        too_early=too_early, total=total, again=again, disturbed=disturbed, memory=vars(memory),
        core=os.environ["NEURON_RT_VISIBLE_CORES"], device=ThreadPoolExecutor().submit(device.to, held).result().device,
        redrawn=draws == [torch.rand(2).tolist(), torch.rand(2, device=device.torch_device).tolist()],
    )
    """
    return run_simulated("trn2-native", RECOMPUTE + script, {VISIBLE: 7}, {VISIBLE: 4}, interpreter=True)


def test_ranks_keep_their_cores_and_sum_exactly_in_one_group_after_another(ours):
    assert [(each["core"], each["device"]) for each in ours] == [("7", "neuron:0"), ("4", "neuron:1")]
    for each in ours:
        assert "init_process_group()" in each["too_early"]
        assert (each["total"], each["again"]) == (2**24 + 1, 2)


def test_random_numbers_replay_on_the_chip_and_on_the_cpu(ours):
    assert all(each["redrawn"] and each["disturbed"] == {"gradient": False, "cpu": False} for each in ours)


def test_memory_is_that_of_one_logical_core(ours):
    memory = ours[1]["memory"]
    assert 1024 <= memory["used"] <= memory["peak"] < memory["total"] == 24 * 2**30


def test_a_world_of_one_may_use_the_device_before_its_group():
    script = """
    from unittest import mock
    from accelerators import get_device

    device = get_device()
    import torch

    value = device.to(torch.ones(2))
    with device.init_process_group() as group:
        total = group.all_reduce(value).tolist()
    with mock.patch("torch.compile") as compile:
        device.compile(abs, fullgraph=True)
    with mock.patch("torch_neuronx.python_ops.nki_kernels.rng_state._has_nki_rng", False):  # As on older chips.
        state = device.get_rng_state()
        device.set_rng_state(state)
    core, options = os.environ["NEURON_RT_VISIBLE_CORES"], compile.call_args.kwargs
    report(total=total, core=core, options=options, state_bytes=len(state["generator"]))
    """
    (result,) = run_simulated("trn2-native", script, {VISIBLE: "12-15", "TORCH_DEVICE_BACKEND_AUTOLOAD": 0})
    options = {"backend": "neuron", "dynamic": False, "fullgraph": True}
    assert result == {"total": [1, 1], "core": "12", "options": options, "state_bytes": 16}


def test_a_world_of_one_that_started_the_runtime_itself_works_but_cannot_form_a_group():
    script = """
    import torch
    from accelerators import get_device

    early, device = torch.ones(1, device="neuron"), get_device()
    report(total=(early + device.to(torch.ones(1))).item(), errors=[attempt(device.init_process_group) for _ in "12"])
    """
    (result,) = run_simulated("trn2-native", script, {})
    assert result["total"] == 2
    assert all("before the first neuron tensor" in error for error in result["errors"])

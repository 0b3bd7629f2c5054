"""What must simply work."""

import os
import sys
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from accelerators import ArgumentError, Ranks, RendezvousError, get_device, save_checkpoint
from support.forks import Fork, fork_ranks, forked, results_of_ranks, wait_forks
from support.processes import (
    CLI,
    REPOSITORY,
    Process,
    free_port,
    python,
    rank_env,
    require_programs,
    require_root,
    run,
    run_python,
    run_ranks,
    wait_all,
)


def alone():
    device = get_device()
    with device.init_process_group() as group:
        assert device.init_process_group() is group and group.process_group is dist.group.WORLD
        model = device.data_parallel(torch.nn.Linear(1, 1))
        with model.no_sync():
            assert list(model.state_dict()) == ["module.weight", "module.bias"]
        return group.ranks, group.all_gather(torch.tensor(3)).tolist(), "MASTER_PORT" in os.environ


def test_without_a_launcher_there_is_a_world_of_one():
    assert forked(alone) == (Ranks(), [3], False)


def use_inside_a_framework():
    with get_device().init_process_group() as group:
        with get_device().init_process_group() as frameworks, frameworks:
            pass
        assert group.all_reduce(1) == 2
    return dist.is_initialized()


def test_only_the_block_that_formed_the_group_closes_it():
    assert results_of_ranks(use_inside_a_framework, 2) == [False, False]


def train_alone_without(what, folder):
    if what == "HashStore":  # As on Windows.
        del dist.HashStore
    else:  # As a build with USE_DISTRIBUTED=0 leaves it.
        for name in [name for name in vars(dist) if name[:2] != "__" and name not in ("is_available", "ProcessGroup")]:
            delattr(dist, name)
        dist.is_available = lambda: False
    device = get_device()
    with device.init_process_group() as group, group.main_first():
        model = device.data_parallel(torch.nn.Linear(1, 1))
        for batch in device.loader(torch.utils.data.DataLoader(torch.ones(2, 1))):
            model(batch).backward()
        save_checkpoint(device.full_state_dict(model), folder / "last.pt")
        assert not group.stop_signal()()
        return group.split(0).all_gather_object("text"), group.all_reduce(model.module.bias.grad).item()


@pytest.mark.parametrize("what", ["HashStore", "torch.distributed"])
def test_a_world_of_one_needs_little_of_torch(what, tmp_path):
    assert forked(train_alone_without, what, tmp_path) == (["text"], 2)
    assert (tmp_path / "last.pt").exists()


def start_three_times():
    totals = []
    for attempt in range(3):
        with get_device().init_process_group(join_timeout=timedelta(minutes=1)) as group:
            totals.append(group.all_reduce(attempt + group.rank))
    return totals


def test_close_and_start_again():
    assert results_of_ranks(start_three_times, 3) == [[3, 6, 9]] * 3


def completed_ranks():
    with get_device().init_process_group() as group:
        return group.ranks


def test_the_rendezvous_fills_in_what_the_launcher_left_out():
    found = results_of_ranks(completed_ranks, 2, env={"LOCAL_RANK": None, "LOCAL_WORLD_SIZE": None})
    assert [(each.local_rank, each.local_world_size, each.node_rank) for each in found] == [(0, 2, 0), (1, 2, 0)]


def add_with_given_ranks(rank, port):
    with get_device().init_process_group(ranks=Ranks(rank, 2, master_addr="localhost", master_port=port)) as group:
        return group.all_reduce(port)


def test_two_jobs_at_once_with_ranks_as_an_argument():
    ports = [free_port(), free_port()]
    forks = [Fork(add_with_given_ranks, rank, port) for rank in range(2) for port in ports]
    assert [outcome.result() for outcome in wait_forks(forks)] == [2 * port for port in ports] * 2


def adopt():
    dist.init_process_group("gloo")
    with get_device().init_process_group() as group:
        total = group.all_reduce({"count": 1})
    survivor = torch.ones(1)
    dist.all_reduce(survivor)
    return total, survivor.item()


def test_a_matching_group_is_adopted_and_left_alive():
    assert results_of_ranks(adopt, 2) == [({"count": 2}, 2)] * 2


def adopt_a_world_of_one():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    get_device().init_process_group()


def test_a_group_of_another_size_is_refused():
    (outcome,) = fork_ranks(adopt_a_world_of_one, 2, ranks=[0])
    assert "group of 1 ranks already exists, but the world size is 2" in outcome.failure(RendezvousError)


def wrap_without_a_group():
    get_device().data_parallel(torch.nn.Linear(1, 1))


def test_ranks_never_train_alone_by_accident():
    outcome = Fork(wrap_without_a_group, env=rank_env(0, 2, free_port())).wait()
    assert "Call device.init_process_group() first" in outcome.failure(RendezvousError)


@pytest.mark.parametrize("timeout", [0, -1, float("nan"), "60", None, timedelta(0)])
def test_a_timeout_must_be_positive(timeout):
    with pytest.raises(ArgumentError, match="join_timeout is"):
        get_device("cpu").init_process_group(join_timeout=timeout)


def from_many_threads():
    sys.setswitchinterval(1e-6)
    with ThreadPoolExecutor(32) as pool:
        devices = set(pool.map(lambda _: get_device(), range(64)))
        groups = set(pool.map(lambda _: get_device().init_process_group(), range(64)))
    return len(devices), len(groups)


def test_threads_share_one_device_and_one_group():
    assert forked(from_many_threads) == (1, 1)


def test_data_loader_workers_leave_the_group_alone(tmp_path):
    (script := tmp_path / "loader.py").write_text("""
import torch
from accelerators import get_device

class Names(list):
    def __getitem__(self, index):
        return super().__getitem__(index).name + get_device().name

if __name__ == "__main__":
    device = get_device()
    with device.init_process_group() as group:
        for method in ("fork", "spawn")[: 2 - group.rank]:
            loader = torch.utils.data.DataLoader(Names([device]), num_workers=1, multiprocessing_context=method)
            assert list(loader) == [["cpucpu"]]
        assert group.all_reduce(1) == 2
""")
    port = free_port()
    for rank in wait_all([Process([sys.executable, script], rank_env(rank, 2, port)) for rank in range(2)]):
        rank.check()


def test_torchrun_restarts_after_a_death(tmp_path):
    (script := tmp_path / "fragile.py").write_text("""
import os, pathlib, signal, sys
from accelerators import get_device

attempt = os.environ["TORCHELASTIC_RESTART_COUNT"]
with get_device().init_process_group() as group:
    group.barrier()
    if attempt == "0" and group.rank == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    pathlib.Path(sys.argv[1], f"attempt {attempt}, rank {group.rank}, sum {group.all_reduce(1)}").touch()
""")
    (results := tmp_path / "results").mkdir()
    run([*CLI, "run", "--nproc", 2, "--max-restarts", 1, script, results]).check()
    assert sorted(os.listdir(results)) == ["attempt 1, rank 0, sum 2", "attempt 1, rank 1, sum 2"]


@pytest.fixture
def two_nodes():
    """Command prefixes for two network namespaces, with host names of their own, joined by a veth pair."""
    require_programs("ip", "nsenter", "unshare")
    require_root()
    holders = [Process(["unshare", "--net", "--uts", "sleep", "600"]) for _ in range(2)]
    try:
        pids = [holder.popen.pid for holder in holders]
        while any(Path(f"/proc/{pid}/comm").read_text() != "sleep\n" for pid in pids):
            assert all(holder.popen.poll() is None for holder in holders), "cannot make a network namespace"
        enter = [["nsenter", "--net", "--uts", "--target", pid] for pid in pids]
        run([*enter[0], "ip", "link", "add", "eth0", "type", "veth", "peer", "name", "eth0", "netns", pids[1]]).check()
        for node, prefix in enumerate(enter):
            for command in (f"address add 10.77.0.{node + 1}/24 dev eth0", "link set eth0 up", "link set lo up"):
                run([*prefix, "ip", *command.split()]).check()
            run([*prefix, sys.executable, "-c", f"import socket; socket.sethostname('node{node}')"]).check()
        yield enter
    finally:
        for holder in holders:
            holder.kill()


def test_two_nodes(two_nodes, tmp_path):
    (script := tmp_path / "nodes.py").write_text("""
import json, socket, torch
from accelerators import get_device

with get_device().init_process_group(timeout=120, join_timeout=120) as group:
    places = group.all_gather_object([socket.gethostname(), group.ranks.node_rank, group.ranks.local_rank])
    print(json.dumps([places, group.all_reduce(torch.tensor(2**40 + group.rank)).item()]))
""")
    options = ["run", "--nnodes", 2, "--master-addr", "10.77.0.1"]
    nodes = [Process([*enter, *CLI, *options, "--node-rank", node, script]) for node, enter in enumerate(two_nodes)]
    for node in wait_all(nodes):
        assert node.json() == [[["node0", 0, 0], ["node1", 1, 0]], 2**41 + 1]


@pytest.mark.parametrize("interface", [None, "lo"])
def test_two_nodes_with_ipv6_only(two_nodes, interface):
    for node, enter in enumerate(two_nodes):
        for command in ("address flush dev eth0", f"address add fd00:77::{node + 1}/64 dev eth0 nodad"):
            run([*enter, "ip", *command.split()]).check()
    script = "import accelerators as a; print(a.get_device().init_process_group(timeout=5).all_reduce(1))"
    env = {"WORLD_SIZE": 2, "MASTER_ADDR": "fd00:77::1", "MASTER_PORT": 29500, "GLOO_SOCKET_IFNAME": interface}
    nodes = wait_all([Process([*enter, *python(script)], env | {"RANK": r}) for r, enter in enumerate(two_nodes)])
    for node in nodes:
        if interface is None:
            assert node.json() == 2
        else:
            assert "the fault is in the network" in node.stderr and "is unusable" not in node.stderr.splitlines()[-1]
    if interface:  # One rank is refused at once. The other only listens, and gloo would let it overrun.
        assert any("gloo was still connecting after 5 s" in node.stderr for node in nodes)


def test_a_cut_link_is_reported_on_both_sides(two_nodes, tmp_path):
    (script := tmp_path / "cut.py").write_text("""
import subprocess, torch
from accelerators import get_device

device = get_device()
with device.init_process_group(timeout=10, join_timeout=300) as group:
    model = device.data_parallel(torch.nn.Linear(8, 1))
    for step in range(3):
        if (step, group.rank) == (2, 1):
            subprocess.run(["ip", "route", "add", "blackhole", "10.77.0.1/32"], check=True)
        model(torch.ones(8)).backward()
""")
    env = {"WORLD_SIZE": 2, "MASTER_ADDR": "10.77.0.1", "MASTER_PORT": 29500, "ACCELERATORS_STALL_SECONDS": 2}
    near, far = wait_all(
        [Process([*enter, sys.executable, script], env | {"RANK": r}) for r, enter in enumerate(two_nodes)]
    )
    assert near.returncode == far.returncode == 1
    assert "No answer from rank 1:" in near.stderr and "missing ranks: 1." in near.stderr
    assert "rank 0, which serves the store, does not answer" in far.stderr and "cut.py:11 in <module>" in far.stderr
    assert "Rank 0 has exited, is stopped or cannot be reached" in far.stderr


def test_stall_reports_grow_linearly():
    script = "import json; from benchmarks.stalls import traffic; print(json.dumps([traffic(16)[0], traffic(160)[0]]))"
    few, many = run_python(script, cwd=REPOSITORY).json()
    assert len(few) == 4 and all(3 < many[work] / few[work] <= 12 for work in few), (few, many)


def test_the_rendezvous_grows_linearly():
    script = "from benchmarks.rendezvous import traffic; print([*map(lambda a, b: b / a, traffic(16), traffic(160))])"
    operations, size = run_python(script, cwd=REPOSITORY).json()
    assert 8 < operations <= 12 and 8 < size <= 12


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_a_rank_exits_cleanly_while_gloo_s_threads_lag():
    script = """
        import os, accelerators
        group = accelerators.get_device().init_process_group()
        group.barrier()
        cores = sorted(os.sched_getaffinity(0))
        for thread in map(int, os.listdir("/proc/self/task")):
            os.sched_setaffinity(thread, {cores[group.rank % len(cores)]})
            if "runloop" in open(f"/proc/self/task/{thread}/comm").read():
                os.sched_setscheduler(thread, os.SCHED_IDLE, os.sched_param(0))
        group.barrier()
    """
    assert [rank.returncode for rank in run_ranks(script, 2)] == [0, 0]

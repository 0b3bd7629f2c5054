"""A rank that sleeps, deadlocks, is stopped or is killed is named, with its line where it has one."""

import logging
import os
import signal
import threading
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from accelerators import ArgumentError, CollectiveError, get_device, load_checkpoint, save_checkpoint
from support.ranks import Fork, fork_ranks, free_port, preset_env, rank_env, results_of_ranks

STALL = "ACCELERATORS_STALL_SECONDS"


def read_from_a_dead_mount():
    time.sleep(600)


def take_a_lock_twice():
    with (lock := threading.Lock()), lock:
        pass


FAULTS = {
    "sleeps": read_from_a_dead_mount,
    "deadlocks": take_a_lock_twice,
    "is stopped": lambda: os.kill(os.getpid(), signal.SIGSTOP),
    "is killed": lambda: os.kill(os.getpid(), signal.SIGKILL),
}


def train(culprit, fault, others_in, timeout, folder):
    """Reports go to a file for each rank."""
    device = get_device()
    with device.init_process_group(timeout=timeout) as group:
        net = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Linear(8, 1))
        model = device.shard(net) if others_in == "a sharded step" else device.data_parallel(device.to(net))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for step in range(4):
            if step == 2:
                group.barrier()
                # Only now, since a slow start on a busy machine is a stall too.
                logging.getLogger("accelerators").addHandler(logging.FileHandler(folder / f"{group.rank}.log"))
                if group.rank == culprit:
                    FAULTS[fault]()
            if others_in == "torch.distributed":
                dist.all_reduce(device.to(torch.ones(1)))
            elif others_in == "a barrier":
                group.barrier()
            else:
                model(device.to(torch.ones(2, 8))).sum().backward()
            device.step(optimizer)


def start(preset, size, *arguments, stall=None):
    port = free_port()
    return [
        Fork(train, *arguments, env=preset_env(preset) | rank_env(r, size, port) | {STALL: stall}) for r in range(size)
    ]


def await_report(folder, forks):
    try:
        for _ in range(2400):
            if reports := [text for log in folder.glob("*.log") if "ook" in (text := log.read_text())]:
                return reports
            time.sleep(0.05)
        pytest.fail("no rank logged a report")
    finally:
        for fork in forks:
            fork.kill()


def case(preset, *rest, full=False):
    marks = [] if preset == "cpu" else [pytest.mark.xla if "xla" in preset else pytest.mark.presets]
    return pytest.param(preset, *rest, marks=marks + [pytest.mark.full] * full)


PAIRWISE = [
    ("cpu", 2, "sleeps", "DDP"),
    ("cpu", 0, "deadlocks", "a sharded step"),
    ("cpu", 1, "is stopped", "torch.distributed"),
    ("cpu", 0, "is stopped", "DDP"),
    ("gaudi3-eager", 0, "sleeps", "torch.distributed"),
    ("gaudi3-eager", 1, "is stopped", "a sharded step"),
    ("trn1-xla", 1, "deadlocks", "DDP"),
    ("trn1-xla", 0, "sleeps", "a sharded step"),
]
ON_DEMAND = [
    (preset, culprit, fault, others_in)
    for preset in ("cpu", "gaudi3-eager", "trn1-xla")
    for culprit, fault in ((0, "sleeps"), (1, "deadlocks"), (0, "is stopped"), (1, "is stopped"))
    for others_in in ("DDP", "a sharded step", "torch.distributed")
]


@pytest.mark.parametrize(
    ("preset", "culprit", "fault", "others_in"),
    [case(*each) for each in PAIRWISE] + [case(*each, full=True) for each in ON_DEMAND if each not in PAIRWISE],
)
def test_one_report_names_the_rank(preset, culprit, fault, others_in, tmp_path):
    forks = start(preset, 3 if preset == "cpu" else 2, culprit, fault, others_in, 500, tmp_path, stall=2)
    (report,) = await_report(tmp_path, forks)
    if fault != "is stopped":
        assert f"Look at rank {culprit}: the others are waiting" in report, report
        line = report.partition(f"  rank {culprit} on ")[2].splitlines()[:2]
        assert "after step 2" in line[0] and line[1].endswith(f" in {FAULTS[fault].__name__}"), report
    else:
        assert ("No answer from rank 1:" if culprit else "rank 0, which serves the store, does not answer") in report
    assert f"{__file__}:" in report and " in train" in report


@pytest.mark.parametrize(
    ("preset", "size", "culprit", "fault", "others_in", "words"),
    [
        case("cpu", 3, 2, "sleeps", "DDP", ["missing ranks: 2.", "in read_from_a_dead_mount"]),
        case("cpu", 2, 1, "deadlocks", "a barrier", ["barrier failed", "in take_a_lock_twice"]),
        case("cpu", 2, 0, "is stopped", "a barrier", ["Rank 0 has exited, is stopped"]),
        case("cpu", 5, 0, "is killed", "DDP", ["Rank 0 has exited"]),
        case("cpu", 4, 2, "is killed", "a sharded step", ["No answer from rank 2:"]),
        case("gaudi3-eager", 2, 1, "is killed", "DDP", ["missing ranks: 1."]),
        case("trn1-xla", 2, 1, "is killed", "DDP", ["missing ranks: 1."]),
        *(
            case(preset, 2, culprit, "is killed", others_in, [words], full=True)
            for preset in ("gaudi3-eager", "trn1-xla")
            for culprit, words in ((0, "Rank 0 has exited"), (1, "missing ranks: 1."))
            for others_in in ("a sharded step", "torch.distributed")
        ),
    ],
)
def test_the_error_carries_the_finding(preset, size, culprit, fault, others_in, words, tmp_path):
    # A death must not wait for the timeout, which here is longer than the harness waits.
    forks = start(preset, size, culprit, fault, others_in, 1000 if fault == "is killed" else 8, tmp_path)
    try:
        for fork in forks[:culprit] + forks[culprit + 1 :]:
            message = fork.wait().failure((RuntimeError, CollectiveError))
            assert all(word in message for word in words), message
    finally:
        for fork in forks:
            fork.kill()


def pause(seconds, reported=None):
    """Rank 1 pauses for so many seconds. Given a path, they count from the first report, however late that comes."""
    records = []
    with get_device().init_process_group() as group:
        group.barrier()
        logger = logging.getLogger("accelerators")
        logger.addFilter(lambda record: records.append(record) or (reported and reported.touch()))
        for _ in range(1200):
            if group.rank == 1 and reported and not reported.exists():
                time.sleep(0.05)
        time.sleep(seconds * group.rank)
        group.barrier()  # Either rank may be the one that logs, so neither counts before the pause is over.
        return sum(group.all_gather_object(len(records))), group.all_reduce(1)


def test_a_long_pause_only_logs_once(tmp_path):
    assert results_of_ranks(pause, 2, 2, tmp_path / "reported", env={STALL: " 0.5 "}) == [(1, 2)] * 2


def use_torch_alone():
    records = []
    with get_device().init_process_group() as group:
        logging.getLogger("accelerators").addFilter(records.append)
        for _ in range(60):
            dist.all_reduce(torch.ones(1))
            time.sleep(0.1)
        return group.all_reduce(len(records))


def test_torch_s_own_collectives_count_as_progress():
    assert results_of_ranks(use_torch_alone, 2, env={STALL: 3}) == [0, 0]


def test_zero_turns_reports_off():
    assert results_of_ranks(pause, 2, 1, env={STALL: 0}) == [(0, 2)] * 2


def test_a_bad_setting_is_named():
    for outcome in fork_ranks(pause, 2, 0, env={STALL: "5 min"}):
        assert f"{STALL}='5 min' must be a number" in outcome.failure(ArgumentError)


class SlowToWrite:
    def __reduce__(self):
        time.sleep(3)
        return list, ()


def take_long(folder):
    with get_device().init_process_group(timeout=4) as group:
        save_checkpoint({"slow": SlowToWrite()}, folder / "last.pt")
        with group.main_first(timeout=100):
            time.sleep(5 * group.is_main)
        return load_checkpoint(folder / "last.pt", weights_only=False)


def test_a_save_and_a_download_may_outlast_the_timeout(tmp_path):
    assert results_of_ranks(take_long, 2, tmp_path) == [{"slow": []}] * 2


def overstay(released):
    group = get_device().init_process_group()
    try:
        with group.main_first(timeout=0.5):
            while not released.exists():
                time.sleep(0.05)
    finally:
        released.touch()


def test_main_first_has_its_own_deadline(tmp_path):
    for outcome in fork_ranks(overstay, 2, tmp_path / "released"):
        assert "Rank 0 is still inside the main_first() block after 0.5 s" in outcome.failure(CollectiveError)


def wait_in_a_barrier(folder):
    with get_device().init_process_group() as group:
        Path(folder, str(group.rank)).touch()
        while group.rank and not Path(folder, "released").exists():
            time.sleep(0.05)
        group.barrier()


def test_ctrl_c_ends_a_collective(tmp_path):
    port = free_port()
    waiting, late = (Fork(wait_in_a_barrier, tmp_path, env=rank_env(rank, 2, port)) for rank in range(2))
    while len(os.listdir(tmp_path)) < 2:
        time.sleep(0.05)
    time.sleep(0.5)
    os.kill(waiting.process.pid, signal.SIGINT)
    try:
        waiting.wait().failure(KeyboardInterrupt)
    finally:
        (tmp_path / "released").touch()
    assert "Rank 0" in late.wait().failure(CollectiveError)

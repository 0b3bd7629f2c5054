"""`launch()`, from a test, a script, a launcher and a real Jupyter kernel."""

import os
import signal
import threading
import time
from pathlib import Path

import pytest

from accelerators import ArgumentError, LauncherError, PlacementError, get_device, launch
from support.processes import CLI, Process, python, run
from support.ranks import forked, results_of_ranks


def add_ranks(offset):
    import torch

    device = get_device()
    with device.init_process_group() as group:
        print(f"größe {group.world_size}")
        return group.rank, group.all_reduce(device.to(torch.tensor(group.rank + offset)))


@pytest.mark.quick
def test_it_can_be_called_again_and_again(capsys):
    before, place = dict(os.environ), "RANK"
    for count in (None, 3):
        assert launch(lambda: os.environ[place], nproc=count, device=" CPU ") == ["0", "1", "2"][: count or 1]
    assert dict(os.environ) == before


@pytest.mark.parametrize(
    "preset",
    [pytest.param("gaudi2-lazy", marks=pytest.mark.presets), pytest.param("tpu-v4-xla", marks=pytest.mark.xla)],
)
def test_results_come_in_rank_order_and_on_the_cpu(preset, monkeypatch, capsys):
    monkeypatch.setenv("ACCELERATORS_SIMULATE", preset)
    results = launch(add_ranks, 10.0)
    assert [(rank, total.device.type, total.item()) for rank, total in results] == [(0, "cpu", 21), (1, "cpu", 21)]
    assert capsys.readouterr().out.count("größe 2") == 2


def launch_as_a_rank():
    return [(rank, total.item()) for rank, total in launch(add_ranks, 1)], os.getpid() in launch(os.getpid)


def test_under_a_launcher_it_calls_the_function_and_gathers():
    assert results_of_ranks(launch_as_a_rank, 2) == [([(0, 3), (1, 3)], True)] * 2


def fail_on_rank_1(folder):
    with get_device().init_process_group() as group:
        (folder / str(os.getpid())).touch()
        group.barrier()
        if group.rank == 1:
            raise KeyError("a bad batch")
        group.barrier()


def is_running(pid):
    stat = Path(f"/proc/{pid}/stat")
    return stat.exists() and ") Z " not in stat.read_text()


def test_the_first_failure_is_raised_with_its_traceback(tmp_path):
    with pytest.raises(KeyError, match="a bad batch") as caught:
        launch(fail_on_rank_1, tmp_path, nproc=2)
    assert str(caught.value.__cause__).startswith("Rank 1 failed:") and "in fail_on_rank_1" in str(
        caught.value.__cause__
    )
    assert [is_running(pid) for pid in os.listdir(tmp_path)] == [False, False]


class NeedsTwo(Exception):
    def __init__(self, first, second):
        super().__init__(f"{first} and {second}")


def end_rank_1(how):
    if os.environ["RANK"] == "1":
        how()
    time.sleep(600)


def raise_what_cannot_be_rebuilt():
    raise NeedsTwo(1, 2)


@pytest.mark.parametrize(
    ("how", "message"),
    [
        (lambda: os.kill(os.getpid(), signal.SIGKILL), "Rank 1 was killed by SIGKILL"),
        (lambda: os._exit(7), "Rank 1 exited with status 7"),
        (raise_what_cannot_be_rebuilt, "NeedsTwo: 1 and 2"),
    ],
)
def test_a_rank_that_ends_otherwise_is_named(how, message):
    with pytest.raises(LauncherError, match=message):
        launch(end_rank_1, how, nproc=2)


def ask_for_nine_gaudis():
    with pytest.raises(PlacementError, match="8"):
        launch(print, nproc=9)


@pytest.mark.presets
def test_bad_arguments_start_nothing():
    refusals = [
        ((None,), {}, "needs a function"),
        ((print,), {"nproc": 0}, "nproc is 0"),
        ((print, threading.Lock()), {}, "lock"),
    ]
    for arguments, options, message in refusals:
        with pytest.raises(ArgumentError, match=message):
            launch(*arguments, **options)
    forked(ask_for_nine_gaudis, preset="gaudi2-lazy")


@pytest.mark.parametrize("launcher", ["launch", "run"])
def test_ranks_do_not_outlive_a_killed_launcher(launcher, tmp_path):
    (pids := tmp_path / "pids").mkdir()
    rank = f"import os, time; open(f'{pids}/{{os.getpid()}}', 'w'); time.sleep(600)"
    if launcher == "run":
        process = Process([*CLI, "run", "--nproc", 2, "--no-python", *python(rank)])
    else:
        process = Process(python(f"import accelerators; accelerators.launch(lambda: exec({rank!r}), nproc=2)"))
    while len(os.listdir(pids)) < 2 and process.popen.poll() is None:
        time.sleep(0.05)
    time.sleep(0.5)
    process.popen.kill()
    process.wait()
    for _ in range(600):
        if not (running := [pid for pid in os.listdir(pids) if is_running(pid)]):
            break
        time.sleep(0.05)
    assert len(os.listdir(pids)) == 2 and not running


@pytest.mark.parametrize(
    ("fault", "status", "ending"),
    [
        ("raise ValueError('a bad batch')", 1, "failed with ValueError: a bad batch"),
        ("raise SystemExit(42)", 42, "failed with SystemExit: 42"),
        pytest.param("os.kill(os.getpid(), 9)", 137, "was killed by SIGKILL", marks=pytest.mark.full),
    ],
)
def test_run_ends_with_the_rank_that_failed_first(fault, status, ending, tmp_path):
    (script := tmp_path / "train.py").write_text(f"""
import atexit, os, time, accelerators
with accelerators.get_device().init_process_group() as group:
    if group.rank == 2:
        atexit.register(time.sleep, 100)  # So that the others exit first.
        {fault}
    group.barrier()
""")
    finished = run([*CLI, "run", "--nproc", 3, script])
    assert finished.stderr.splitlines()[-1] == f"accelerators: rank 2 on {os.uname().nodename} {ending}"
    assert finished.returncode == status


CELLS = [
    """
import pathlib, time
from accelerators import get_device, launch

scale = 10

def train(folder):
    import torch

    with get_device().init_process_group() as group:
        group.print("started")
        while not pathlib.Path(folder, "seen").exists():
            time.sleep(0.05)
        return group.all_reduce(torch.tensor(scale)).item()
""",
    "print(launch(train, {folder!r}, nproc=2))",
]
LIGHTNING_CELLS = [
    """
import lightning, torch
from accelerators import launch
from accelerators.integrations.lightning import DeviceStrategy

class Mean(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(()))

    def training_step(self, batch):
        return -self.weight * batch.sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1)

def train(model):
    trainer = lightning.Trainer(strategy=DeviceStrategy(), max_steps=1, barebones=True)
    trainer.fit(model, torch.utils.data.DataLoader(torch.tensor([1.0, 3.0])))
    return trainer.world_size, model.weight.item()
""",
    "print(launch(train, Mean(), nproc=2))",
]


@pytest.mark.parametrize(
    ("cells", "printed"),
    [(CELLS, "[20, 20]"), pytest.param(LIGHTNING_CELLS, "[(2, 2.0), (2, 2.0)]", marks=pytest.mark.frameworks)],
    ids=["plain", "lightning"],
)
def test_in_a_jupyter_kernel(cells, printed, tmp_path):
    from jupyter_client.manager import start_new_kernel

    output = []

    def show(message):
        output.append(message["content"].get("text", ""))
        if "started" in output[-1]:  # The ranks wait for this, so their output must appear while they run.
            (tmp_path / "seen").touch()

    kernel, client = start_new_kernel(startup_timeout=200, cwd=str(tmp_path))
    try:
        for cell in cells:
            reply = client.execute_interactive(cell.format(folder=str(tmp_path)), output_hook=show, timeout=400)
            assert reply["content"]["status"] == "ok", (reply["content"], output)
    finally:
        client.stop_channels()
        kernel.shutdown_kernel(now=True)
    assert printed in "".join(output)

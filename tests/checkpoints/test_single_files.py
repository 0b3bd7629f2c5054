import argparse
import os
import resource
import signal
import sys
from pathlib import Path

import numpy
import pytest
import torch

from accelerators import CheckpointError, get_device, load_checkpoint, save_checkpoint
from accelerators.checkpoint import _atomic_io as files
from support.forks import Fork, fork_ranks, forked
from support.processes import python, require_programs, require_root, run, run_python


@pytest.fixture
def previous(tmp_path):
    save_checkpoint({"step": 1}, tmp_path / "last.pt")
    return tmp_path / "last.pt"


def assert_whole_and_alone(previous):
    assert torch.load(previous, weights_only=True) == {"step": 1}
    assert os.listdir(previous.parent) == ["last.pt"]


def test_it_is_an_ordinary_file_in_which_shared_storage_stays_shared(tmp_path):
    base = torch.arange(6.0)
    save_checkpoint({"base": base, "part": base[2:]}, path := tmp_path / "new folder" / "é.pt")
    for state in (torch.load(path, weights_only=True), load_checkpoint(str(path))):
        state["base"].neg_()
        assert state["part"].tolist() == [-2, -3, -4, -5]


@pytest.mark.parametrize(
    "preset", [pytest.param("gaudi2-lazy", marks=pytest.mark.presets), pytest.param("trn1-xla", marks=pytest.mark.xla)]
)
def test_device_tensors_are_saved_as_cpu_tensors_wherever_they_sit(preset, tmp_path):
    script = """
        import sys, types, torch
        from accelerators import get_device, save_checkpoint

        base = get_device().to(torch.arange(6.0)) + 1
        views = {"base": base, "alias": base.detach(), "front": base[:2], "back": base[4:]}
        save_checkpoint(views | {"hidden": types.SimpleNamespace(weight=torch.nn.Parameter(base * 2))}, sys.argv[1])
    """
    finished = run_python(script, tmp_path / "a.pt", env={"ACCELERATORS_SIMULATE": preset}).check()
    assert "holds types.SimpleNamespace" in finished.stderr
    state = torch.load(tmp_path / "a.pt", weights_only=False)
    assert [state[name].tolist() for name in ("front", "back", "alias")] == [[1, 2], [5, 6], [1, 2, 3, 4, 5, 6]]
    assert state["base"].data_ptr() == state["alias"].data_ptr()
    weight = state["hidden"].weight
    assert type(weight) is torch.nn.Parameter and weight.is_cpu and weight.requires_grad and weight[5] == 12


@pytest.mark.parametrize(
    ("thing", "name"), [(argparse.Namespace(), "argparse.Namespace"), (numpy.ones(1), "numpy.ndarray")]
)
def test_other_state_is_saved_with_a_warning_that_names_the_type(tmp_path, thing, name):
    with pytest.warns(UserWarning, match=f"holds {name}"):
        save_checkpoint({"nested": [thing]}, path := tmp_path / "a.pt")
    with pytest.raises(CheckpointError, match="If you trust the file, pass weights_only=False"):
        load_checkpoint(path)
    assert load_checkpoint(path, weights_only=False) == {"nested": [thing]}


def test_urls_and_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    for step, path in enumerate(["memory://runs/a.pt", f"file://{tmp_path}/a.pt", "~/b.pt"]):
        save_checkpoint({"step": step}, path)
        assert load_checkpoint(path) == {"step": step}
    assert sorted(os.listdir(tmp_path)) == ["a.pt", "b.pt"]
    with pytest.raises(CheckpointError, match="nosuch"):
        save_checkpoint({}, "nosuch://a.pt")


def test_a_link_stays_a_link_and_permissions_stay(previous):
    previous.chmod(0o600)
    (link := previous.with_name("latest.pt")).symlink_to(previous.name)
    save_checkpoint({"step": 2}, link)
    assert link.is_symlink() and load_checkpoint(previous) == {"step": 2} and previous.stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize("keep", [0, 0.01, 0.5, 0.99])
def test_a_truncated_file(tmp_path, keep):
    save_checkpoint({"weights": torch.ones(1000)}, path := tmp_path / "cut.pt")
    os.truncate(path, int(path.stat().st_size * keep))
    with pytest.raises(CheckpointError, match=r"cut\.pt: it is truncated"):
        load_checkpoint(path)


def test_paths_that_cannot_be_used(previous):
    for path, cause in (
        (previous.parent, "directory"),
        (previous / "a.pt", "Not a directory"),
        ("", "file name"),
        (None, "file name"),
    ):
        for use in (load_checkpoint, lambda path: save_checkpoint({}, path)):
            with pytest.raises(CheckpointError, match=cause):
                use(path)
    with pytest.raises(CheckpointError, match=r"pickle|local object"):
        save_checkpoint({"schedule": lambda step: 1}, previous)
    assert_whole_and_alone(previous)


def save_without_permission(folder):
    save_checkpoint({}, Path(folder, "first.pt"))  # Imports all that it needs while it still may.
    os.chdir(folder)
    os.chmod(".", 0o555)
    if os.geteuid() == 0:
        os.seteuid(65534)
    try:
        save_checkpoint({}, "second.pt")
    finally:
        os.seteuid(os.getuid())


def test_an_unwritable_folder(tmp_path):
    if os.geteuid() == 0:
        require_root()  # Root may write anywhere, so it must be able to become someone else.
    assert "second.pt: Permission denied" in Fork(save_without_permission, tmp_path).wait().failure(CheckpointError)


def save_until_stopped(path, unnamed_files, limit):
    if not unnamed_files:
        files._open_unnamed = lambda folder: None
    # Python ignores this signal. By default it kills the process at the write that passes the limit.
    signal.signal(signal.SIGXFSZ, limit)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**20, 2**20))
    save_checkpoint({"weights": torch.ones(2**20)}, path)


@pytest.mark.parametrize("unnamed_files", [True, False])
def test_a_writer_killed_in_mid_save_leaves_the_previous_file(previous, unnamed_files):
    assert Fork(save_until_stopped, previous, unnamed_files, signal.SIG_DFL).wait().status == -signal.SIGXFSZ
    if not unnamed_files or sys.platform != "linux":
        (partial,) = previous.parent.glob(".last.pt.*.partial")
        partial.unlink()
    assert_whole_and_alone(previous)


@pytest.mark.parametrize("unnamed_files", [True, False])
def test_a_write_that_fails_leaves_the_previous_file(previous, unnamed_files):
    outcome = Fork(save_until_stopped, previous, unnamed_files, signal.SIG_IGN).wait()
    assert "File too large" in outcome.failure(CheckpointError)
    assert_whole_and_alone(previous)


def test_a_full_disk_leaves_the_previous_file(tmp_path):
    require_programs("unshare", "mount")
    require_root()
    script = """
        import json, os, subprocess, sys, torch
        from accelerators import *

        subprocess.run(["mount", "-t", "tmpfs", "-o", "size=1m", "tmpfs", sys.argv[1]], check=True)
        os.chdir(sys.argv[1])
        save_checkpoint({"step": 1}, "last.pt")
        try:
            save_checkpoint({"weights": torch.ones(2**20)}, "last.pt")
        except CheckpointError as error:
            print(json.dumps([str(error), load_checkpoint("last.pt"), os.listdir()]))
    """
    message, state, names = run(["unshare", "--mount", *python(script, tmp_path)]).json()
    assert "No space left on device" in message and state == {"step": 1} and names == ["last.pt"]


def save_in_job(folder, name, collective=True):
    with get_device().init_process_group() as group:
        if collective or group.rank == 1:
            save_checkpoint({"writer": group.rank}, Path(folder, name), collective=collective)
            return load_checkpoint(Path(folder, name))
        return None


def test_rank_0_writes_and_the_file_is_there_when_any_rank_returns(tmp_path):
    assert [outcome.result() for outcome in fork_ranks(save_in_job, 3, tmp_path, "a.pt")] == [{"writer": 0}] * 3


def test_one_rank_can_write_alone(tmp_path):
    assert [each.result() for each in fork_ranks(save_in_job, 2, tmp_path, "a.pt", False)] == [None, {"writer": 1}]


def test_a_failure_is_raised_on_every_rank(previous):
    for outcome in fork_ranks(save_in_job, 3, previous, "a.pt"):
        assert "a.pt: Not a directory" in outcome.failure(CheckpointError)


def save_without_group(path):
    save_checkpoint({}, path)


def test_ranks_without_a_group_do_not_all_write(previous):
    for outcome in fork_ranks(save_without_group, 2, previous):
        assert "collective=False" in outcome.failure(CheckpointError)
    assert_whole_and_alone(previous)


def save_in_dry_run(path):
    type(get_device()).dry_run = True
    with pytest.warns(UserWarning, match="was not written"):
        save_checkpoint({"step": 2}, path)


def test_a_dry_run_writes_nothing(previous):
    forked(save_in_dry_run, previous)
    assert_whole_and_alone(previous)

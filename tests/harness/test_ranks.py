"""The harness itself: a check that cannot fail would make every test on it worthless."""

import os
import sys
import time

import pytest
import torch

from accelerators import Host
from support.ranks import PRESETS, Job, fork_ranks, forked, on_ranks


def pid():
    return os.getpid()


def fail_on_rank_one(group, how):
    if group.rank == 1:
        if how == "die":
            os._exit(7)
        assert group.rank + 1 == 5
    time.sleep(600)


def hang():
    time.sleep(600)


def surroundings():
    return Host.current().initial_env.get("COLOUR"), torch.initial_seed(), "torch_xla" in sys.modules


@on_ranks(quick="cpu", full=PRESETS)
@pytest.mark.parametrize("value", [1, 3])
def test_ranks_form_one_group_on_the_presets_device(device, group, preset, value, tmp_path):
    assert device.probe().simulated == (preset != "cpu")
    assert group.all_reduce(device.to(torch.tensor(value))).item() == group.world_size * value
    assert group.broadcast_object(tmp_path) == tmp_path


def test_equal_jobs_share_their_processes():
    assert Job().run(pid) == Job("cpu", 2).run(pid) != Job(env={"COLOUR": "red"}).run(pid)


@pytest.mark.parametrize(
    ("function", "options", "message"),
    [
        (fail_on_rank_one, {"how": "assert"}, r"(?s)rank 0 .*Still running.*rank 1 .*assert \(1 \+ 1\) == 5"),
        (fail_on_rank_one, {"how": "die"}, r"(?s)rank 1 .*status 7"),
        (hang, {"timeout": 0.2}, "Still running"),
    ],
    ids=["assert", "death", "hang"],
)
def test_a_failure_is_reported_and_the_next_test_gets_new_ranks(function, options, message, monkeypatch):
    monkeypatch.setattr("support.ranks._SECONDS_AFTER_FAILURE", 0)
    job = Job(env={"COLOUR": "red"})
    before = job.run(pid)
    with pytest.raises(AssertionError, match=message):
        job.run(function, **options)
    assert not set(job.run(pid)) & set(before)


def test_a_fork_looks_like_a_new_process():
    first, second = (each.result() for each in fork_ranks(surroundings, 2, env=[{"COLOUR": "red"}, {}]))
    assert (first[0], second[0]) == ("red", None)
    assert first[1] != second[1]
    assert not first[2]


@pytest.mark.full
def test_an_interpreter_or_a_preloaded_server_can_stand_in():
    assert forked(surroundings, env={"COLOUR": "red"}, interpreter=True)[0] == "red"
    assert forked(surroundings, env={"COLOUR": "red"}, preload="transformers")[0] == "red"

"""The vote behind `stop_signal`, in shared memory and, as between hosts, over gloo."""

import os
import random
import signal
import time

import pytest

from accelerators import CollectiveError, get_device
from accelerators.distributed import votes
from support.ranks import fork_ranks, on_ranks


@on_ranks("cpu", world_size=3)
@pytest.mark.parametrize("one_host", [True, False])
def test_all_ranks_turn_at_the_call_after_the_first_yes(group, one_host, monkeypatch):
    if not one_host:
        opened = votes._InSharedMemory
        monkeypatch.setattr(votes, "_InSharedMemory", lambda path, *rest: opened(path + "-" * group.rank, *rest))
    for seed in range(6):
        first_yes, pauses = random.Random(seed).choices(range(8), k=3), random.Random(seed + group.rank)
        vote = votes.start_votes(group._new_host_channel("a test")[1], 100)
        assert isinstance(vote, votes._OverGloo) != one_host
        outcomes = []
        for call in range(10):
            time.sleep(pauses.choice([0, 0, 0.01]))
            outcomes.append(vote(call >= first_yes[group.rank]))
        vote.close()
        assert outcomes == [call > min(first_yes) for call in range(10)]


def poll_until_a_rank_dies():
    with get_device().init_process_group(timeout=1000) as group:
        stop = group.stop_signal()
        for step in range(5):
            if (step, group.rank) == (2, 1):
                os.kill(os.getpid(), signal.SIGKILL)
            stop()


def test_a_dead_rank_is_not_waited_for():
    assert "missing ranks: 1." in fork_ranks(poll_until_a_rank_dies, 2)[0].failure(CollectiveError)

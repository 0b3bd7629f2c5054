"""A rank that dies at any moment of a save leaves a run that restores whole."""

import os
import random
import signal
import threading
import time

import torch

from accelerators import get_device
from accelerators.checkpoint import Checkpoints
from support.checkpoints import CHECKPOINTS, recorded_warnings
from support.ranks import Fork, free_port, preset_env, rank_env


def state_at(step):
    """Each rank writes half of the parameters, so a mixture of two saves would show."""
    return {"model": torch.nn.ParameterList(torch.full((2**14,), float(step)) for _ in range(4)), "step": step}


def save_until_killed(folder, victim, moment):
    group, checkpoints = get_device().init_process_group(), Checkpoints(folder, keep=1)
    step = (checkpoints.restore(state_at(0)) or 0) + 1
    start = time.monotonic()
    checkpoints.save(state_at(step), step)
    checkpoints.wait()
    if group.rank == victim:
        # From here on a save is always in flight, and the moment is a fraction of the time that one takes.
        threading.Timer(moment * (time.monotonic() - start), os.kill, (os.getpid(), signal.SIGKILL)).start()
    while True:
        step += 1
        checkpoints.save(state_at(step), step)


def test_fifty_kills(tmp_path):
    chooser, latest, interrupted = random.Random(0), 0, 0
    for _ in range(50):
        victim, moment, port = chooser.randrange(2), chooser.random(), free_port()
        envs = [preset_env("cpu") | rank_env(rank, 2, port) for rank in range(2)]
        ranks = [Fork(save_until_killed, tmp_path, victim, moment, env=env, preload=CHECKPOINTS) for env in envs]
        try:
            assert ranks[victim].wait().status == -signal.SIGKILL
        finally:
            ranks[1 - victim].kill()  # As the launcher would.

        checkpoints, state = Checkpoints(tmp_path), state_at(0)
        with recorded_warnings() as messages:
            step = checkpoints.restore(state)
        assert step > latest and state["step"] == step and all((each == step).all() for each in state["model"])
        assert not [message for message in messages if "damaged" in message]
        latest = step
        interrupted += len(list(tmp_path.iterdir())) > 1
    assert interrupted, "No kill fell inside a save."

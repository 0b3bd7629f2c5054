"""Running a test module's function in real processes, forked from one that has imported torch already.

A fork starts in milliseconds, and a fresh interpreter in seconds. The simulator needs a fresh one.
"""

import multiprocessing
import os
import pickle
import runpy
import signal
import tempfile
import traceback
from dataclasses import dataclass
from pathlib import Path

import pytest

from support.processes import free_port, rank_env

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["pytest", "hypothesis", "torch._dynamo", "accelerators.distributed.formation"])


@dataclass
class Outcome:
    status: int
    value: object = None
    error: BaseException | None = None
    trace: str = ""

    def result(self):
        assert self.status == 0 and self.error is None, f"status {self.status}\n{self.trace}"
        return self.value

    def failure(self, kind):
        """The message of the error, which must be of that kind."""
        assert isinstance(self.error, kind), f"status {self.status}, value {self.value!r}\n{self.trace}"
        return str(self.error)


class Fork:
    """`function` must be at the top level of its module. An `env` value of None unsets."""

    def __init__(self, function, *arguments, env=None):
        self._folder = tempfile.TemporaryDirectory(prefix="fork-")
        self._file = Path(self._folder.name, "outcome")
        merged = {name: str(value) for name, value in {**os.environ, **(env or {})}.items() if value is not None}
        target = (function.__code__.co_filename, function.__name__)
        self.process = _CONTEXT.Process(target=_call, args=(*target, arguments, merged, self._file))
        self.process.start()

    def wait(self, timeout=120):
        with self._folder:
            self.process.join(timeout)
            if self.process.is_alive():
                self.kill()
                pytest.fail(f"a process still ran after {timeout} s")
            told = pickle.loads(self._file.read_bytes()) if self._file.exists() else ()
            return Outcome(self.process.exitcode, *told)

    def kill(self):
        self.process.kill()
        self.process.join()


def _call(module_file, name, arguments, env, outcome_file):
    os.environ.clear()
    os.environ.update(env)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell starts background jobs with it ignored.
    try:
        outcome = (runpy.run_path(module_file)[name](*arguments),)
    except pytest.fail.Exception as error:  # It cannot be pickled.
        outcome = (None, AssertionError(str(error)), traceback.format_exc())
    except BaseException as error:
        outcome = (None, error, traceback.format_exc())
    outcome_file.write_bytes(pickle.dumps(outcome))


def wait_forks(forks):
    try:
        return [fork.wait() for fork in forks]
    finally:
        for fork in forks:
            fork.kill()


def forked(function, *arguments, env=None):
    """The function's result."""
    return Fork(function, *arguments, env=env).wait().result()


def fork_ranks(function, world_size, *arguments, env=None, ranks=None):
    """Each rank's outcome. `ranks` starts other ranks than the world has."""
    port, ranks = free_port(), range(world_size) if ranks is None else ranks
    return wait_forks([Fork(function, *arguments, env=rank_env(r, world_size, port) | (env or {})) for r in ranks])


def results_of_ranks(function, world_size, *arguments, env=None):
    outcomes = fork_ranks(function, world_size, *arguments, env=env)
    # A rank that fails makes the others fail too, so all their stories are told.
    assert not any(outcome.error or outcome.status for outcome in outcomes), "\n".join(each.trace for each in outcomes)
    return [outcome.value for outcome in outcomes]

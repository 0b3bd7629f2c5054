"""The processes under `support.ranks`, whose docstring is the manual.

A fork of a server that has imported torch starts in milliseconds, and an interpreter that imports it in seconds.
"""

import atexit
import contextlib
import functools
import importlib.util
import io
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import time
import weakref
from dataclasses import dataclass
from multiprocessing import Pipe
from multiprocessing.reduction import send_handle
from pathlib import Path
from types import FunctionType

import pytest

from support._forkserver import PADDING
from support.processes import REPOSITORY, free_port, rank_env

TIMEOUT = 300
_TESTS = REPOSITORY / "tests"
_START = f"import sys; sys.path.append({str(_TESTS)!r}); from support._forkserver import main; main(*sys.argv[1:])"
# Every optimizer imports Dynamo.
_ALWAYS = ("pytest", "hypothesis", "torch._dynamo", "torch.testing._comparison")
_PRELOADS = {
    "transformers": ("transformers.modeling_utils", "transformers.models.auto.modeling_auto", "transformers.trainer"),
}
if importlib.util.find_spec("torch_xla"):
    # The frameworks import torch_xla, which must wait for the rank's preset. These parts cost most, and do not.
    _ALWAYS += ("torch._inductor.fx_passes.post_grad", "requests")
    _PRELOADS = {"transformers": ("transformers.models.auto.configuration_auto",), "lightning": ()}


@dataclass
class Outcome:
    """How a call ended. `status` is the exit status, or 0 if the process lives on."""

    status: int
    value: object = None
    error: BaseException | None = None
    trace: str = ""
    output: str = ""

    def result(self):
        assert self.status == 0 and self.error is None, f"status {self.status}\n{self.trace}"
        return self.value

    def failure(self, kind):
        """The message of the error, which must be of that kind."""
        assert isinstance(self.error, kind), f"status {self.status}, value {self.value!r}\n{self.trace}"
        return str(self.error)


class _Server:
    def __init__(self, preload):
        self._connection, theirs = Pipe()
        with theirs:
            if preload:
                _server(()).fork("server", preload, theirs)
            else:
                env = os.environ | {"TORCH_DEVICE_BACKEND_AUTOLOAD": "0", PADDING: "x" * 100_000}
                atexit.register(_start_python("server", theirs, *_ALWAYS, env=env, cwd=tempfile.gettempdir()).wait)
        atexit.register(self._connection.close)

    def fork(self, action, argument, connection):
        self._connection.send((action, argument))
        send_handle(self._connection, connection.fileno(), None)
        return self._connection.recv()

    def ask(self, action, pid):
        self._connection.send((action, pid))
        return self._connection.recv()


_server = functools.cache(_Server)


def _start_python(role, connection, *arguments, **options):
    command = [sys.executable, "-c", _START, role, str(connection.fileno()), *arguments]
    return subprocess.Popen(
        command, pass_fds=[connection.fileno()], stdin=subprocess.DEVNULL, start_new_session=True, **options
    )


def temporary_file(owner):
    """A text file to read a child's output from, which lasts as long as its owner."""
    file = tempfile.NamedTemporaryFile("r", prefix="rank-", errors="replace")  # noqa: SIM115
    weakref.finalize(owner, file.close)
    return file


class Worker:
    """A process, in a session of its own, that runs the functions sent to it. An `env` value of None unsets."""

    def __init__(self, env=None, *, cwd=None, preload=(), interpreter=False, stderr=None):
        env = {name: str(value) for name, value in {**os.environ, **(env or {})}.items() if value is not None}
        cwd = str(cwd or tempfile.gettempdir())  # Away from the checkout, so that the installed package is tested.
        self._output = temporary_file(self)
        self.connection, theirs = Pipe()
        self._popen = None
        with theirs, open(self._output.name, "ab") as output:
            if interpreter:
                self._popen = _start_python("child", theirs, env=env, cwd=cwd, stdout=output, stderr=output)
                self.pid = self._popen.pid
            else:
                names = [preload] if isinstance(preload, str) else preload
                self._server = _server(tuple(module for name in names for module in _PRELOADS.get(name, [name])))
                self.pid = self._server.fork("child", (env, cwd, output.name, stderr or output.name), theirs)

    def send(self, function, *arguments, last=False):
        """Start a call. After the last, the process ends."""
        pickler = _Pickler(call := io.BytesIO())
        pickler.dump((function, arguments))
        with contextlib.suppress(ConnectionError):  # `receive` tells how it died.
            self.connection.send((pickler.test_modules, call.getvalue(), last))

    def receive(self):
        """The call's outcome, or None while it runs."""
        status = self.exitcode
        if self.connection.poll():
            with contextlib.suppress(EOFError, ConnectionError):
                return Outcome(0, *pickle.loads(self.connection.recv_bytes()))
        return None if status is None else Outcome(status, trace=f"The process ended with status {status}.")

    def read_output(self):
        """What it has written to stdout and stderr since the last reading."""
        return self._output.read()

    @property
    def exitcode(self):
        return self._popen.poll() if self._popen else self._server.ask("poll", self.pid)

    def is_alive(self):
        return self.exitcode is None

    def kill(self):
        """End it and its children."""
        if not self._popen:
            self._server.ask("kill", self.pid)
        elif self.is_alive():
            os.killpg(self.pid, signal.SIGKILL)
            self._popen.wait()


class _Pickler(pickle.Pickler):
    """Notes the test modules that a call refers to, since only pytest can import them by name."""

    def __init__(self, file):
        super().__init__(file)
        self.test_modules = {}

    def reducer_override(self, value):
        if isinstance(value, (type, FunctionType)) and not value.__module__.startswith("support."):
            path = getattr(sys.modules.get(value.__module__), "__file__", None)
            if path and (Path(path).is_relative_to(_TESTS) or Path(path).name.startswith("test_")):
                self.test_modules[value.__module__] = path
        return NotImplemented


class Fork:
    """One call in a new process. `options` are those of `Worker`."""

    def __init__(self, function, *arguments, env=None, **options):
        self.process = Worker(env, **options)
        self.process.send(function, *arguments, last=True)

    def wait(self, timeout=TIMEOUT):
        deadline, outcome = time.monotonic() + timeout, None
        while (outcome := outcome or self.process.receive()) is None or self.process.is_alive():
            if time.monotonic() > deadline:
                self.kill()
                pytest.fail(f"A process still ran after {timeout} s.\n{self.process.read_output()}")
            time.sleep(0.01)
        outcome.status, outcome.output = self.process.exitcode, self.process.read_output()
        print(outcome.output, end="")
        return outcome

    def kill(self):
        self.process.kill()


def preset_env(preset):
    """The variables that choose a preset of the simulator, or "cpu". None chooses nothing."""
    if preset is None:
        return {}
    return {"ACCELERATORS_DEVICE": "cpu"} if preset == "cpu" else {"ACCELERATORS_SIMULATE": preset, "PJRT_DEVICE": None}


def wait_forks(forks):
    try:
        return [fork.wait() for fork in forks]
    finally:
        for fork in forks:
            fork.kill()


def forked(function, *arguments, preset=None, env=None, **options):
    """The function's result, from a new process that no launcher started."""
    return Fork(function, *arguments, env=preset_env(preset) | (env or {}), **options).wait().result()


def fork_ranks(function, world_size, *arguments, preset=None, env=None, ranks=None, **options):
    """Each new rank's outcome. `env` may be a list with one for each. `ranks` starts other ranks than the world has."""
    port, ranks = free_port(), range(world_size) if ranks is None else ranks
    envs = env if isinstance(env, list) else [env or {}] * len(ranks)
    envs = [preset_env(preset) | rank_env(rank, world_size, port) | own for rank, own in zip(ranks, envs, strict=True)]
    return wait_forks([Fork(function, *arguments, env=own, **options) for own in envs])


def results_of_ranks(function, world_size, *arguments, **options):
    """Each new rank's result."""
    outcomes = fork_ranks(function, world_size, *arguments, **options)
    # A rank that fails makes the others fail too, so show every traceback.
    assert not any(outcome.error or outcome.status for outcome in outcomes), "\n".join(each.trace for each in outcomes)
    return [outcome.value for outcome in outcomes]

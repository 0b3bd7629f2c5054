"""Running scripts and ranks in fresh processes."""

import contextlib
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import textwrap
from dataclasses import dataclass
from pathlib import Path

import pytest

REPOSITORY = Path(__file__).resolve().parents[2]
CLI = [sys.executable, "-m", "accelerators"]


@dataclass
class Finished:
    returncode: int
    stdout: str
    stderr: str

    def check(self):
        assert self.returncode == 0, f"exit status {self.returncode}\n{self.stdout}\n{self.stderr}"
        return self

    def json(self):
        """The last line that a successful process printed, parsed."""
        return json.loads(self.check().stdout.splitlines()[-1])


class Process:
    """A command in a session of its own, so that a timeout ends its children too. An `env` value of None unsets."""

    def __init__(self, command, env=None, cwd=None):
        merged = {name: str(value) for name, value in {**os.environ, **(env or {})}.items() if value is not None}
        self._outputs = [tempfile.TemporaryFile("w+", errors="replace") for _ in range(2)]  # noqa: SIM115
        self.popen = subprocess.Popen(
            [str(word) for word in command],
            env=merged,
            cwd=cwd or tempfile.gettempdir(),  # Away from the checkout, so that the installed package is tested.
            stdin=subprocess.DEVNULL,
            stdout=self._outputs[0],
            stderr=self._outputs[1],
            start_new_session=True,
        )

    def wait(self, timeout=300):
        try:
            self.popen.wait(timeout)
        except subprocess.TimeoutExpired:
            self.kill()
            pytest.fail(f"{self.popen.args} still ran after {timeout} s\n" + "\n".join(self._read()))
        return Finished(self.popen.returncode, *self._read())

    def kill(self):
        if self.popen.poll() is None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.popen.pid, signal.SIGKILL)
            self.popen.wait()

    def _read(self):
        texts = []
        for output in self._outputs:
            with output:
                output.seek(0)
                texts.append(output.read())
        return texts


def python(script, *arguments):
    """The command that runs a script, given as a path or as source text."""
    start = [script] if isinstance(script, Path) else ["-c", textwrap.dedent(script)]
    return [sys.executable, *start, *arguments]


def run(command, *, env=None, cwd=None, timeout=300):
    return Process(command, env, cwd).wait(timeout)


def run_python(script, *arguments, **options):
    return run(python(script, *arguments), **options)


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


def rank_env(rank, world_size, port):
    identity = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": world_size, "LOCAL_WORLD_SIZE": world_size}
    return identity | {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}


def wait_all(processes, timeout=300):
    try:
        return [process.wait(timeout) for process in processes]
    finally:
        for process in processes:
            process.kill()


def run_ranks(script, world_size=2, *arguments, env=None, cwd=None, timeout=300):
    """Run a script once per rank with plain RANK variables, which saves the torch import that torchrun costs."""
    port, command = free_port(), python(script, *arguments)
    ranks = [Process(command, rank_env(rank, world_size, port) | (env or {}), cwd) for rank in range(world_size)]
    return wait_all(ranks, timeout)


def lacking(reason):
    """Skip the test, except in CI, where everything must be present."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def require_programs(*names):
    if missing := [name for name in names if shutil.which(name) is None]:
        lacking(f"needs {', '.join(missing)}; .ci/run shows how to install that")


def require_root():
    # For an ordinary user, tests/support/offline maps one id to root, which is too few for Slurm.
    if sys.platform != "linux" or os.geteuid() != 0 or Path("/proc/self/uid_map").read_text().split()[2:] == ["1"]:
        lacking("needs root on Linux")

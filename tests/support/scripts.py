"""Whole Python programs in forks that have imported torch, which saves each of them seconds.

For a program that must be the one to import torch, use `support.processes`, or pass `interpreter=True`.
"""

import atexit
import os
import runpy
import sys
import textwrap
import threading
import traceback
from pathlib import Path
from types import ModuleType

from support.forks import TIMEOUT, Fork, preset_env, temporary_file
from support.processes import Finished, Process, free_port, python, rank_env, wait_all


class _ForkedProcess:
    def __init__(self, words, env, cwd, preload):
        self._stderr = temporary_file(self)
        self._fork = Fork(_run_as_main, *words, env=env, cwd=cwd, preload=preload, stderr=self._stderr.name)
        self.kill = self._fork.kill

    def wait(self, timeout=TIMEOUT):
        with self._stderr:
            try:
                outcome = self._fork.wait(timeout)
            finally:
                print(stderr := self._stderr.read(), end="", file=sys.stderr)
        if outcome.error:  # torch's autoload failed, so the program never began.
            return Finished(1, outcome.output, stderr + outcome.trace)
        return Finished(outcome.status, outcome.output, stderr)


def start_script(script, *arguments, preset=None, env=None, cwd=None, preload=(), interpreter=False):
    """Start a path, source text, or "-m" with a module's name. The result has `wait()` and `kill()`."""
    command = [sys.executable, script, *arguments] if script == "-m" else python(script, *arguments)
    env = preset_env(preset) | (env or {})
    return Process(command, env, cwd) if interpreter else _ForkedProcess(map(str, command[1:]), env, cwd, preload)


def run_script(script, *arguments, **options):
    return start_script(script, *arguments, **options).wait()


def start_script_ranks(script, envs, *arguments, **options):
    """Start a script once for each set of variables, as the ranks of one job. A single one gets no launcher's."""
    port, size = free_port(), len(envs)
    envs = [(rank_env(rank, size, port) if size > 1 else {}) | env for rank, env in enumerate(envs)]
    return [start_script(script, *arguments, env=env, **options) for env in envs]


def run_script_ranks(script, envs, *arguments, **options):
    return wait_all(start_script_ranks(script, envs, *arguments, **options))


def _run_as_main(first, *rest):
    status = 0
    try:
        if first == "-c":
            sys.argv = [first, *rest[1:]]
            main = sys.modules["__main__"] = ModuleType("__main__")
            exec(compile(textwrap.dedent(rest[0]), "<string>", "exec"), vars(main))
        elif first == "-m":
            sys.argv = list(rest)
            runpy.run_module(rest[0], run_name="__main__", alter_sys=True)
        else:
            sys.argv = [first, *rest]
            sys.path.insert(0, str(Path(first).parent))
            runpy.run_path(first, run_name="__main__")
    except SystemExit as stop:
        status = stop.code or 0
        if not isinstance(status, int):
            print(status, file=sys.stderr)
            status = 1
    except BaseException:
        traceback.print_exc()
        status = 1
    # As an interpreter ends, but without unloading torch.
    threading._shutdown()
    atexit._run_exitfuncs()
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)

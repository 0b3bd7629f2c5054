"""The side of `support.forks` that runs in other processes: the server that has imported torch, and its children."""

import ast
import contextlib
import ctypes
import gc
import importlib
import os
import pickle
import signal
import sys
import tempfile
import traceback
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle
from pathlib import Path
from types import ModuleType

PADDING = "TEST_ENVIRON_PADDING"
# These remember which vendors' packages were found, and a preset changes the answer.
_CACHING_MODULES = ("transformers.utils.import_utils", "accelerate.utils.imports")


def serve(connection, modules):
    """Import the modules, then fork, poll and kill children on request, until pytest hangs up."""
    for name in modules:
        importlib.import_module(name)
    assert "torch_xla" not in sys.modules, f"One of {modules} imports torch_xla, which must wait for the rank's preset"
    gc.freeze()  # Otherwise each child's first collection copies every page.
    statuses, servers = {}, set()
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            action, argument = connection.recv()
            if action in ("child", "server"):
                pid = _fork(connection, action, argument)
                statuses[pid] = None
                servers.update([pid] if action == "server" else [])
                connection.send(pid)
                continue
            if statuses[argument] is None:
                statuses[argument] = _reap(argument, kill=action == "kill")
            connection.send(statuses[argument])
    for pid in [pid for pid, status in statuses.items() if status is None]:
        if pid in servers:
            os.waitpid(pid, 0)  # It has children of its own to end.
        else:
            _reap(pid, kill=True)


def _fork(connection, action, argument):
    handle = recv_handle(connection)
    if pid := os.fork():
        os.close(handle)
        return pid
    status = 1
    try:
        connection.close()
        os.setsid()
        os.set_inheritable(handle, False)
        if action == "server":
            serve(Connection(handle), argument)
        else:
            _become_new_process(*argument)
            answer_calls(Connection(handle))
        status = 0
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(status)


def _reap(pid, kill):
    if kill:
        os.kill(pid, signal.SIGKILL)
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(pid, signal.SIGKILL)
    ended, status = os.waitpid(pid, 0 if kill else os.WNOHANG)
    return os.waitstatus_to_exitcode(status) if ended else None


def _become_new_process(env, cwd, stdout, stderr):
    """Leave this fork as it would be had it started with those variables and then imported torch."""
    import torch

    for descriptor, path in ((1, stdout), (2, stderr)):
        with open(path, "ab") as file:
            os.dup2(file.fileno(), descriptor)
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(env)
    _rewrite_initial_environment(env)
    sys.path[:0] = [path for path in env.get("PYTHONPATH", "").split(os.pathsep) if path]
    importlib.invalidate_caches()
    tempfile.tempdir = None
    torch.default_generator.seed()
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.seed()
    for module in filter(None, map(sys.modules.get, _CACHING_MODULES)):
        for value in vars(module).values():
            getattr(value, "cache_clear", lambda: None)()


def _rewrite_initial_environment(env):
    """Plugins read /proc/self/environ to tell the user's variables from the vendor's. The server left room there."""
    if sys.platform == "linux":
        start, end = map(int, Path("/proc/self/stat").read_text().rpartition(")")[2].split()[47:49])
        entries = os.fsencode("".join(f"{name}={value}\0" for name, value in env.items()) + f"{PADDING}=")
        assert len(entries) < end - start, "The variables are too long for a fork; pass interpreter=True"
        ctypes.memmove(start, entries.ljust(end - start - 1, b"x") + b"\0", end - start)


def answer_calls(connection, forked=True):
    """Run each function that pytest sends, and send back its value or its error."""
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell starts background jobs with it ignored.
    last, autoload = False, forked
    while not last:
        try:
            modules, call, last = connection.recv()
        except EOFError:
            return
        try:
            if autoload and (torch := sys.modules["torch"])._is_device_backend_autoload_enabled():
                torch._import_device_backends()
            autoload = False
            for name, path in modules.items():
                _load_test_module(name, path)
            function, arguments = pickle.loads(call)
            answer = pickle.dumps((function(*arguments), None, ""))
        except BaseException as error:
            answer = pickle.dumps((None, _picklable(error), traceback.format_exc()))
        sys.stdout.flush()
        sys.stderr.flush()
        connection.send_bytes(answer)


def _picklable(error):
    pytest = sys.modules.get("pytest")
    if pytest and isinstance(error, pytest.skip.Exception):
        return importlib.import_module("unittest").SkipTest(error.msg)
    try:
        return pickle.loads(pickle.dumps(error))
    except Exception:
        return AssertionError(f"{type(error).__name__}: {error}")


def _load_test_module(name, path):
    """Under the name that pytest gave it, so that its functions and classes pickle, and with pytest's assert."""
    from _pytest.assertion.rewrite import rewrite_asserts

    if name in sys.modules:
        return
    for depth in range(1, name.count(".") + 1):
        package = ".".join(name.split(".")[:depth])
        sys.modules.setdefault(package, ModuleType(package))
    source = Path(path).read_bytes()
    tree = ast.parse(source, path)
    rewrite_asserts(tree, source, path)
    module = sys.modules[name] = ModuleType(name)
    module.__file__ = path
    exec(compile(tree, path, "exec", dont_inherit=True), vars(module))


def main(role, handle, *modules):
    os.set_inheritable(int(handle), False)
    if role == "server":
        serve(Connection(int(handle)), modules)
        os._exit(0)  # Unloading torch takes a second.
    answer_calls(Connection(int(handle)), forked=False)

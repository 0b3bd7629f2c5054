"""The one way to run test code on real ranks, on the CPU or on a preset of the simulator.

A test that runs on every rank
------------------------------

    @on_ranks("cpu", "gaudi3-eager", "trn1-xla", full=PRESETS, quick="cpu")
    @pytest.mark.parametrize("dtype", [torch.float32, torch.int64])
    def test_sum(device, group, dtype):
        assert group.all_reduce(device.to(torch.ones(1, dtype=dtype))).item() == group.world_size

That is a pytest test for each preset, which `-k` selects. It gets the markers `presets` and `xla` as it needs them.
Presets named only in `full` run on demand (`--full`), and those in `quick` belong to the quick tier.

The rank supplies the arguments `device`, `group` (asking for either starts both), `preset` and `monkeypatch`. Any other
is a parameter or a fixture of pytest's, and is pickled: `tmp_path` works, and is the same on all ranks; a lambda does
not. The ranks run the test's module again, so keep its top level cheap, and import torch_xla inside functions.

Values for the parent to judge
------------------------------

    def train(device, group, steps):
        return [...]  # Anything that pickles, with tensors on the CPU.

    @pytest.mark.parametrize("job", jobs("cpu", "tpu-v4-xla", preload="transformers"))
    def test_losses(job):
        first, second = job.run(train, steps=3)

To judge one run in several tests, call `run` in a `pytest.fixture(scope="module", params=jobs(...))`.

Options of `on_ranks`, `jobs` and `Job`
---------------------------------------

world_size  2 unless given, but 4 on tpu-v6e-native, where two chips make no mesh.
            A single process gets no launcher's variables.
env         Variables for all ranks, or a list with those of each. A value of None unsets.
preload     "transformers", "lightning" or a module's name, to import once for all jobs instead of once in each rank.
            No module may import torch_xla, so beside that only a part of the two frameworks is preloaded.
setup       A function that each rank calls once, before its first test.
fresh       True for new ranks that end with the test.

Tests with the same preset and options share live ranks, even across files, so leave the process as you found it.
After a failure, a death or a timeout the ranks are killed, and the next test gets new ones.

New processes, for start-up, faults and kills
---------------------------------------------

    value = forked(function, *arguments, preset="trn2-native", env={...})
    values = results_of_ranks(function, 2, *arguments, preset="gaudi2-lazy")
    outcomes = fork_ranks(function, 2, *arguments)  # Each has result(), failure(ErrorType), status and output.
    fork = Fork(function, *arguments, env=preset_env("cpu") | rank_env(0, 2, port))  # Has process.pid, kill(), wait().

Nothing is started for the function, and the test marks itself `presets` or `xla`. All take `preload` and `cwd`.

Every rank is forked from a server that has imported torch, and runs torch's backend autoload once its variables are
set. So it is like a script whose first line is `import torch`, except that the ranks share a hash seed and skip
`atexit`. Where that matters, pass `interpreter=True` to these four, or run a script with `support.processes`.
To run a whole script, such as an example, in such forks, see `support.scripts`.
"""

import functools
import inspect
import time
import warnings
from multiprocessing.connection import wait
from unittest import SkipTest

import pytest

from support.forks import TIMEOUT, Fork, Worker, fork_ranks, forked, preset_env, results_of_ranks, wait_forks
from support.processes import free_port, rank_env

__all__ = [
    "EAGER_PRESETS",
    "PRESETS",
    "XLA_PRESETS",
    "Fork",
    "Job",
    "fork_ranks",
    "forked",
    "free_port",
    "jobs",
    "on_ranks",
    "preset_env",
    "rank_env",
    "results_of_ranks",
    "wait_forks",
]

EAGER_PRESETS = ("gaudi2-lazy", "gaudi3-eager", "trn2-native", "tpu-v6e-native")
XLA_PRESETS = ("trn1-xla", "tpu-v4-xla")
PRESETS = (*EAGER_PRESETS, *XLA_PRESETS)

_MOST_LIVE_JOBS = 8
_SECONDS_AFTER_FAILURE = 3
_live = {}  # In pytest: each job's workers, the least recently used first.


class Job:
    """Ranks that start at their first use, and stay alive for later tests."""

    def __init__(self, preset="cpu", world_size=None, *, env=None, preload=(), setup=None, fresh=False):
        world_size = world_size or (4 if preset == "tpu-v6e-native" else 2)
        self.preset, self.world_size = preset, world_size
        self._envs = env if isinstance(env, list) else [env or {}] * world_size
        self._preload, self._setup, self._fresh = preload, setup, fresh
        self._key = (preset, repr([sorted(each.items()) for each in self._envs]), repr(preload), setup, fresh)

    def __repr__(self):
        return f"Job({self.preset!r}, {self.world_size})"

    def run(self, function, /, *, timeout=TIMEOUT, **arguments):
        """Call a module's top-level function on every rank, and return the values in the launcher's rank order."""
        __tracebackhide__ = True
        workers = _live.pop(self._key, None) or self._start()
        try:
            for worker in workers:
                worker.send(_call_on_rank, function, arguments, self.preset, self._setup)
            values = _values(_outcomes(workers, timeout), self)
        except BaseException:
            _kill(workers)
            raise
        finally:
            for rank, worker in enumerate(workers):
                if output := worker.read_output():
                    print(f"--- rank {rank} ---\n{output}")
        _live[self._key] = workers
        if self._fresh:
            self.close()
        return values

    def close(self):
        """End the ranks, after a test that has changed them for good."""
        _kill(_live.pop(self._key, ()))

    def _start(self):
        if len(_live) >= _MOST_LIVE_JOBS:
            _kill(_live.pop(next(iter(_live))))
        port, size = free_port(), self.world_size
        identities = [rank_env(rank, size, port) if size > 1 else {} for rank in range(size)]
        envs = [preset_env(self.preset) | identity | own for identity, own in zip(identities, self._envs, strict=True)]
        return [Worker(env, preload=self._preload) for env in envs]


def jobs(*presets, full=(), quick=(), **options):
    """A marked pytest parameter for each preset, whose value is a `Job`."""
    full, quick = ((names,) if isinstance(names, str) else names for names in (full, quick))
    usual = (*presets, *quick) or ("cpu",) * (not full)
    parameters = []
    for preset in dict.fromkeys((*usual, *full)):
        marks = {
            "presets": preset not in ("cpu", None),
            "xla": preset in XLA_PRESETS,
            "full": preset not in usual,
            "quick": preset in quick,
        }
        chosen = [getattr(pytest.mark, name) for name, applies in marks.items() if applies]
        parameters.append(pytest.param(Job(preset, **options), id=preset or "plain", marks=chosen))
    return parameters


def on_ranks(*presets, timeout=TIMEOUT, **options):
    """Make a function a test that runs on every rank of each of `jobs(*presets, **options)`."""

    def decorate(function):
        @functools.wraps(function)
        def test(job, **arguments):
            __tracebackhide__ = True
            job.run(test, timeout=timeout, **arguments)

        supplied = {"device", "group", "preset", "monkeypatch"}
        names = [name for name in inspect.signature(function).parameters if name not in supplied]
        kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
        test.__signature__ = inspect.Signature([inspect.Parameter(name, kind) for name in ("job", *names)])
        test.on_rank = function
        return pytest.mark.parametrize("job", jobs(*presets, **options))(test)

    return decorate


def _call_on_rank(function, arguments, preset, setup):
    function = getattr(function, "on_rank", function)
    if setup:
        _call_once(setup)
    wanted = inspect.signature(function).parameters
    supplied = {"preset": preset}
    if "device" in wanted or "group" in wanted:
        from accelerators import get_device

        device = get_device()
        supplied |= {"device": device, "group": device.init_process_group()}
    with pytest.MonkeyPatch.context() as supplied["monkeypatch"], warnings.catch_warnings():
        return function(**{name: value for name, value in supplied.items() if name in wanted} | arguments)


@functools.cache
def _call_once(function):
    function()


def _outcomes(workers, timeout):
    """None for a rank that still runs. Once one has failed, the others may be waiting for it, so they get less time."""
    deadline, outcomes = time.monotonic() + timeout, [None] * len(workers)
    while None in outcomes and time.monotonic() < deadline:
        wait([worker.connection for worker, outcome in zip(workers, outcomes, strict=True) if not outcome], 0.5)
        outcomes = [outcome or worker.receive() for worker, outcome in zip(workers, outcomes, strict=True)]
        if any(outcome and outcome.trace for outcome in outcomes):
            deadline = min(deadline, time.monotonic() + _SECONDS_AFTER_FAILURE)
    return outcomes


def _values(outcomes, job):
    __tracebackhide__ = True
    if all(outcome and not outcome.trace for outcome in outcomes):
        return [outcome.value for outcome in outcomes]
    errors = [outcome.error for outcome in outcomes if outcome and outcome.trace]
    if errors and all(isinstance(error, SkipTest) for error in errors):
        pytest.skip(str(errors[0]))
    reports = [(outcome.trace or "Passed.") if outcome else "Still running, and killed." for outcome in outcomes]
    raise AssertionError("".join(f"\n--- rank {rank} of {job} ---\n{report}" for rank, report in enumerate(reports)))


def _kill(workers):
    for worker in workers:
        worker.kill()

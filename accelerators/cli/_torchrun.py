"""Driving torchrun in this process."""

from __future__ import annotations

import argparse
import os
import signal
import socket
import sys
import tempfile
from collections.abc import Mapping
from contextlib import ExitStack
from types import ModuleType
from typing import Any

from accelerators._runtime import failure_log
from accelerators._utils.messages import describe
from accelerators._utils.network import LOOPBACK, free_port
from accelerators.errors import DeviceUnavailableError, LauncherError
from accelerators.launchers._detect import get_ranks
from accelerators.plugin_utils import temporary_environ

_OURS_TO_FILL = ("nproc_per_node", "nnodes", "node_rank", "master_addr", "master_port")
_TORCHRUN_PORT = 29500
_SECONDS_TO_SAVE = 600
_TIMEOUT_VARIABLE = "TORCH_ELASTIC_SHUTDOWN_TIMEOUT"


def parser() -> argparse.ArgumentParser:
    """torchrun's parser, changed to give None for our options when neither they nor their PET_ variables are set."""
    found: argparse.ArgumentParser = _torchrun().get_args_parser()
    found.set_defaults(**{name: None for name in _OURS_TO_FILL if f"PET_{name.upper()}" not in os.environ})
    return found


def fill_in_nodes(arguments: argparse.Namespace) -> None:
    """Under another launcher, each of its tasks is a node. Raises ValueError for options that cannot be used."""
    outer = get_ranks()
    if arguments.nnodes is None and (outer.local_world_size or 1) > 1:
        raise LauncherError(
            f"{outer.launcher} started {outer.local_world_size} tasks on this node, and each would start ranks of its "
            "own. Start one task per node, or start the script itself without `accelerators run`."
        )
    arguments.nnodes = arguments.nnodes or str(outer.world_size)
    if not all(part.strip().isdecimal() and int(part) for part in arguments.nnodes.split(":", 1)):
        raise ValueError(f"argument --nnodes: {arguments.nnodes!r} is neither a count nor MIN:MAX")
    alone = arguments.nnodes.split(":")[-1].strip() == "1"
    if arguments.node_rank is None:
        arguments.node_rank = 0 if alone else outer.rank
    static = not (arguments.standalone or arguments.rdzv_endpoint) and arguments.rdzv_backend == "static"
    if arguments.node_rank < 0 or (static and arguments.node_rank >= fewest_nodes(arguments)):
        raise ValueError(f"the node rank is {arguments.node_rank}, but --nnodes is {arguments.nnodes}")
    address = outer.master_addr if outer.world_size > 1 else os.environ.get("MASTER_ADDR", "").strip()
    arguments.master_addr = arguments.master_addr or (LOOPBACK if alone else address)
    if static and not arguments.master_addr:
        raise LauncherError(f"This job spans {arguments.nnodes} nodes. Set MASTER_ADDR to the address of the first.")
    if arguments.master_port is None:
        # A fixed default would make two jobs on one machine collide.
        chosen = outer.master_port if not alone or "MASTER_PORT" in os.environ else None
        arguments.master_port = chosen or (free_port() if alone else _TORCHRUN_PORT)


def fewest_nodes(arguments: argparse.Namespace) -> int:
    return int(arguments.nnodes.partition(":")[0])


def launch(arguments: argparse.Namespace, count: int, variables: Mapping[str, str]) -> int:
    """The exit status of the first rank that failed, as a shell would give it."""
    torchrun = _torchrun()
    from torch.distributed import DistError
    from torch.distributed.elastic.multiprocessing.api import SignalException
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
    from torch.distributed.elastic.rendezvous import RendezvousError

    from accelerators.cli._signals import Relay

    seconds = _seconds_to_save(arguments)
    relay = Relay(seconds, wrapped=arguments.no_python)
    arguments.nproc_per_node = str(count)
    # If ACCELERATORS_LAUNCHER names this process's launcher, the ranks would inherit it and ignore torchrun.
    forced = {"ACCELERATORS_LAUNCHER": "torchrun"} if "ACCELERATORS_LAUNCHER" in os.environ else {}
    with ExitStack() as stack:
        notes = stack.enter_context(tempfile.TemporaryDirectory(prefix="accelerators-failures-"))
        stack.enter_context(temporary_environ({**forced, **variables, failure_log.VARIABLE: notes}))
        stack.enter_context(relay.installed())
        if not arguments.log_dir and arguments.redirects == arguments.tee == "0":
            # torchrun would make a folder of its own, and leave it behind.
            arguments.log_dir = stack.enter_context(tempfile.TemporaryDirectory(prefix="accelerators-run-"))
        try:
            torchrun.run(arguments)
        except ChildFailedError as error:
            return _blame(error.failures, failure_log.read(notes))
        except SignalException as error:
            if relay.timed_out:
                print(
                    f"accelerators: the ranks still ran {seconds} s after SIGTERM, and were killed. "
                    f"Set {_TIMEOUT_VARIABLE} to give them longer.",
                    file=sys.stderr,
                )
            for failure in relay.failures:
                if failure.exitcode != -signal.SIGTERM:
                    return _report(f"local rank {failure.local_rank}", failure)
            return 128 + int(error.sigval)
        except (DistError, RendezvousError, OSError, ValueError) as error:
            raise LauncherError(
                f"torchrun could not start the job: {describe(error).splitlines()[0]}. Check its options, the master "
                f"address and that port {arguments.master_port} is free."
            ) from error
    return 0


def _blame(failures: Mapping[int, Any], notes: list[failure_log.Failure]) -> int:
    """Name the failure that caused the others. `failures` is torchrun's record of each failed rank on this host."""
    noted = {note.launcher_rank for note in notes}
    # torchrun ends the remaining ranks with SIGTERM, so any other ending without a note is a rank's own.
    unnoted = [rank for rank, each in failures.items() if rank not in noted and each.exitcode != -signal.SIGTERM]
    if not notes or (unnoted and notes[0].caused_by_another):
        rank = min(unnoted or failures, key=lambda rank: failures[rank].timestamp)
        return _report(f"rank {rank} on {socket.gethostname()}", failures[rank])
    first = notes[0]
    also = "" if first.rank == first.launcher_rank else f" (the launcher's {first.launcher_rank})"
    # The backend's error has the cause on a later line.
    lines = first.error.splitlines()
    text = next((line for line in lines if first.caused_by_another and "failed. " in line), lines[0])
    print(f"accelerators: rank {first.rank}{also} on {first.host} failed with {text[:500]}", file=sys.stderr)
    return first.status


def _report(who: str, failure: Any) -> int:
    status: int = failure.exitcode if failure.exitcode > 0 else 128 - failure.exitcode
    ending = f"was killed by {failure.signal_name()}" if failure.exitcode < 0 else f"exited with status {status}"
    print(f"accelerators: {who} {ending}", file=sys.stderr)
    return status


def _seconds_to_save(arguments: argparse.Namespace) -> int:
    """From the option or the variable of recent torchruns. We read the variable under older ones too."""
    option = getattr(arguments, "shutdown_timeout", None)
    given = str(os.environ.get(_TIMEOUT_VARIABLE, _SECONDS_TO_SAVE) if option is None else option).strip()
    if not given.isdecimal():
        name = _TIMEOUT_VARIABLE if option is None else "--shutdown-timeout"
        raise LauncherError(f"{name} is {given!r}, but must be a whole number of seconds.")
    return int(given)


def _torchrun() -> ModuleType:
    # The launcher needs no device, and the ranks would inherit whatever a vendor's import writes.
    with temporary_environ({"TORCH_DEVICE_BACKEND_AUTOLOAD": "0"}):
        try:
            from torch.distributed import run
        except Exception as error:
            raise DeviceUnavailableError(f"torch cannot be imported ({describe(error)}). Reinstall it.") from error
    return run

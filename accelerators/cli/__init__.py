"""The `accelerators` command. Exit status: 0 fine, 1 a problem was found, 2 wrong usage."""

from __future__ import annotations

import argparse
import os
import signal
import sys
import warnings
from collections.abc import Sequence
from importlib import metadata

from accelerators.cli import _check, _doctor, _export, _presets, _run
from accelerators.cli._options import apply_choices
from accelerators.errors import AcceleratorError

__all__ = ["main"]

_COMMANDS = {"doctor": _doctor, "check": _check, "run": _run, "export": _export, "presets": _presets}


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    warnings.formatwarning = lambda message, *_, **__: f"warning: {message}\n"
    try:
        arguments = _run.parse(words[1:]) if words[:1] == ["run"] else _parser().parse_args(words)
        apply_choices(arguments)
        status: int = _COMMANDS[arguments.command].main(arguments)
        sys.stdout.flush()
    except AcceleratorError as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:
        # The reader has gone, as `head` does. Python would complain when it flushes again at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    return status


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="accelerators", description="Find, test and use this machine's PyTorch devices.", epilog=_EXIT_STATUS
    )
    parser.add_argument("--version", action="version", version=f"%(prog)s {metadata.version('accelerators')}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, module in _COMMANDS.items():
        module.add_arguments(commands.add_parser(name, help=module.SUMMARY, description=module.SUMMARY))
    return parser


_EXIT_STATUS = "Exit status: 0 fine, 1 a problem was found, 2 wrong usage."

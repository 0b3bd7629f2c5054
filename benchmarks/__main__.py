"""Run the benchmarks named on the command line, or all, and print each figure beside its target."""

from __future__ import annotations

import argparse
import importlib
import sys

_USUAL = (
    "cold_start",
    "hot_paths",
    "step",
    "start_up",
    "rendezvous",
    "stalls",
    "checkpoint",
    "checkpoints",
    "checkpoint_scale",
    "sharding",
    "parallelism",
    "compare",
    "from_cuda",
    "loader",
)
_ON_XLA = ("xla_graphs",)


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of: {', '.join(_USUAL + _ON_XLA)}")
    parser.add_argument("--xla", action="store_true", help="run those that need torch_xla, instead of the others")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - {*_USUAL, *_ON_XLA}:
        parser.error(f"no benchmark is named {', '.join(sorted(unknown))}")
    names = [name for name in (_ON_XLA if arguments.xla else _USUAL) if name in arguments.names or not arguments.names]
    missed = 0
    for name in names:
        try:
            for figure in importlib.import_module(f"benchmarks.{name}").measure():
                print(figure, flush=True)
                missed += not figure.holds
        except SystemExit as failure:  # A child process has failed. The other benchmarks still run.
            print(f"FAILED {name}: {failure}", flush=True)
            missed += 1
    return int(missed > 0)


if __name__ == "__main__":
    sys.exit(main())

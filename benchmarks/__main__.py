"""Run the benchmarks named on the command line, or all, and print each figure beside its target."""

from __future__ import annotations

import argparse
import sys

from benchmarks import checkpoint, cold_start, hot_paths, rendezvous, start_up

_ALL = {
    module.__name__.rpartition(".")[2]: module for module in (cold_start, hot_paths, start_up, rendezvous, checkpoint)
}


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of: {', '.join(_ALL)}")
    names = parser.parse_args().names or list(_ALL)
    if unknown := set(names) - set(_ALL):
        parser.error(f"no benchmark is named {', '.join(sorted(unknown))}")
    missed = 0
    for name in names:
        for figure in _ALL[name].measure():
            print(figure, flush=True)
            missed += not figure.holds
    return int(missed > 0)


if __name__ == "__main__":
    sys.exit(main())

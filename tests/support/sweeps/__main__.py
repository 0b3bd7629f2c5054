"""Run a table on a preset. Entries that the results file already has are not run again, unless they are named."""

import argparse
import collections
import importlib
import json
import os
import signal
import sys
import tempfile
import time
import warnings
from pathlib import Path

from support.sweeps import NotRunError

ACCEPTED = ("right", "refused", "not run")
SECONDS_PER_ENTRY = 120


def main():
    parser = argparse.ArgumentParser(prog="python -m support.sweeps", description=__doc__)
    parser.add_argument("table", choices=["operators", "families"])
    parser.add_argument("preset", help="a preset of the simulator, or `none` for this machine's own device")
    parser.add_argument("names", nargs="*", help="the entries to run (default: all)")
    parser.add_argument("--results", type=Path, help="a file that keeps one JSON line for each entry")
    parser.add_argument("--retry", action="store_true", help="run the entries that did not pass again")
    arguments = parser.parse_intermixed_args()
    if arguments.preset != "none":
        os.environ["ACCELERATORS_SIMULATE"] = arguments.preset
    # Each graph runs once, so optimising its machine code only costs time.
    os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0 --xla_cpu_use_fusion_emitters=false")
    warnings.simplefilter("ignore")
    table = importlib.import_module(f"support.sweeps.{arguments.table}")
    if unknown := set(arguments.names) - set(table.names()):
        parser.error(f"{arguments.table} has no {', '.join(sorted(unknown))}")

    with tempfile.TemporaryDirectory() as scratch:
        path = arguments.results or Path(scratch, "results.jsonl")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
        kept = {name for name, entry in read(path).items() if entry["outcome"] == "right" or not arguments.retry}
        # Importing torch's table seeds the device. That starts native Neuron, which a fork then cannot use.
        run = run_here if arguments.preset == "trn2-native" else run_in_forks
        run(table, arguments.names or [name for name in table.names() if name not in kept], path)
        results = [entry for name, entry in read(path).items() if name in (arguments.names or table.names())]
    for entry in results:
        if entry["outcome"] != "right":
            print("{outcome:<8} {name}: {detail}".format(**entry))
    counts = collections.Counter(entry["outcome"] for entry in results)
    print(f"{arguments.table} on {arguments.preset}:", ", ".join(f"{count} {kind}" for kind, count in counts.items()))
    return any(kind not in ACCEPTED for kind in counts)


def read(path):
    return {entry["name"]: entry for entry in map(json.loads, path.read_text().splitlines())}


def write(path, name, outcome, detail="", seconds=0.0):
    with path.open("a") as file:
        entry = {"name": name, "outcome": outcome, "detail": " ".join(detail.split())[:300], "seconds": seconds}
        print(json.dumps(entry), file=file)


def run_in_forks(table, names, path):
    """XLA can abort, so a fork does the work. Another takes over after the entry that ended it."""
    assert "torch_xla" not in sys.modules, "a fork cannot use a runtime that its parent has started"
    while names:
        before = len(path.read_text().splitlines())
        if (child := os.fork()) == 0:
            run_here(table, names, path)
            os._exit(0)
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        names = names[len(path.read_text().splitlines()) - before :]
        if status > 0:
            sys.exit(status)
        if status:
            write(path, names.pop(0), "aborts", signal.Signals(-status).name)


def run_here(table, names, path):
    from accelerators import AcceleratorError, get_device

    device = get_device()
    device.activate()
    for name in names:
        signal.alarm(SECONDS_PER_ENTRY)
        outcome, detail, began = "right", "", time.monotonic()
        try:
            table.check(device, name)
        except Exception as error:
            kinds = {NotRunError: "not run", AcceleratorError: "refused", AssertionError: "wrong", Exception: "fails"}
            outcome, detail = next(text for kind, text in kinds.items() if isinstance(error, kind)), str(error)
        write(path, name, outcome, detail, round(time.monotonic() - began, 2))
        if outcome == "fails":
            try:
                device.mark_step()
            except RuntimeError:
                return  # A graph that cannot be lowered is still pending, and would fail the next entry too.
    signal.alarm(0)


sys.exit(main())

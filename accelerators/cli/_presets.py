"""`accelerators presets`."""

from __future__ import annotations

import argparse

from accelerators.cli._layout import table
from accelerators.simulation._engine import missing_packages, presets

SUMMARY = "List the simulator's machines."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """It takes none."""


def main(arguments: argparse.Namespace) -> int:
    rows = [("PRESET", "DEVICE", "MACHINE", "RUNS HERE")]
    for name, preset in sorted(presets().items()):
        missing = " ".join(f"'{requirement}'" for requirement in missing_packages(preset))
        rows.append((name, preset.device, preset.description, f"after: pip install {missing}" if missing else "yes"))
    print("\n".join(table(rows)))
    return 0

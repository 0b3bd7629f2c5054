"""Options that several commands share."""

from __future__ import annotations

import argparse
import os

from accelerators._utils.messages import normalize_name
from accelerators.simulation import _engine

_MOST_RANKS = 4096


def add_choices(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", metavar="D", help="the device, by name (default: the best one available)")
    parser.add_argument("--simulate", metavar="PRESET", help="use a simulated machine; see `accelerators presets`")


def apply_choices(arguments: argparse.Namespace) -> None:
    """As variables, so that the ranks inherit them."""
    if name := normalize_name(getattr(arguments, "device", None)):
        os.environ["ACCELERATORS_DEVICE"] = name
    if preset := getattr(arguments, "simulate", None):
        os.environ[_engine.VARIABLE] = preset


def require_simulator_runs() -> None:
    if preset := os.environ.get(_engine.VARIABLE, "").strip():
        _engine.require_runnable(_engine.find_preset(preset))


def rank_count(text: str) -> int:
    if not (text.strip().isdecimal() and len(text) < 10 and 1 <= int(text) <= _MOST_RANKS):
        raise argparse.ArgumentTypeError(f"{text!r:.40} is not a whole number from 1 to {_MOST_RANKS}")
    return int(text)

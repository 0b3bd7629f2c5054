"""Stands in for `habana_frameworks.autoload`, after autoload/__init__.py."""

import importlib
import os

from accelerators_hpu.simulation._machines import simulated_machine

is_loaded = False


def is_autoload_enabled() -> bool:
    if (forced := os.environ.get("PT_HPU_AUTOLOAD")) in ("0", "1"):
        return forced == "1"
    return os.environ.get("PT_HPU_LAZY_MODE", simulated_machine().lazy_mode) != "1"


def __autoload() -> None:
    if not is_loaded and is_autoload_enabled():
        importlib.import_module("habana_frameworks.torch")

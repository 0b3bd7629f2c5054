"""The XLA stack's compile cache ("Persistent cache"; libneuronxla/neuron_cc_wrapper.py). Nothing is really compiled."""

from __future__ import annotations

import argparse
import hashlib
import os
import shlex
import sys
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path

_DEFAULT = "/var/tmp/neuron-compile-cache"
_GRAPH, _COMPILED = "model.hlo_module.pb", "model.neff"


def log(message: str) -> None:
    print(f"Neuron cache: {message}", file=sys.stderr)


def locate(cache_dir: str | None) -> str:
    return cache_dir or os.environ.get("NEURON_COMPILE_CACHE_URL") or _DEFAULT


def folder_of(url: str) -> Path | None:
    """Where the simulator keeps that cache. It stays out of S3, and out of the machine's real default cache."""
    return None if url == _DEFAULT or "://" in url else Path(url, "neuronxcc-simulated")


def compiler(env: Mapping[str, str]) -> Callable[[str], None] | None:
    """`neuron_xla_compile_impl`: an extraction run only stores a new graph, and any other run compiles it."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--cache_dir")
    parser.add_argument("--no_cache", action="store_true")
    parser.add_argument("--retry_failed_compilation", action="store_true")
    own, flags = parser.parse_known_args(shlex.split(env.get("NEURON_CC_FLAGS", "")))
    folder = folder_of(locate(own.cache_dir))
    if folder is None or own.no_cache:
        return None

    def submit(graph: str) -> None:
        entry = folder / f"MODULE_{_digest(graph)[:20]}+{_digest(repr(flags))[:8]}"
        if (entry / _COMPILED).exists():
            return
        entry.mkdir(parents=True, exist_ok=True)
        (entry / _GRAPH).write_text(graph)
        if env.get("NEURON_EXTRACT_GRAPHS_ONLY") != "1":
            log(f"Compiling {entry.name} during the run")
            (entry / _COMPILED).touch()

    return submit


def pending(folder: Path) -> list[Path]:
    return sorted(graph.parent for graph in folder.glob(f"*/{_GRAPH}") if not graph.with_name(_COMPILED).exists())


def compile_entry(entry: Path, work_dir: str) -> bool:
    """Like the compiler, this needs a work folder that exists, and fails on what is not a graph."""
    with tempfile.TemporaryFile(dir=work_dir):
        is_graph = b"stablehlo." in (entry / _GRAPH).read_bytes()
    if is_graph:
        (entry / _COMPILED).touch()
    return is_graph


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()

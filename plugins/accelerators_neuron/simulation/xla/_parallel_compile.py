"""Stands in for `torch_neuronx.parallel_compile.neuron_parallel_compile`, the module of AWS's tool of that name."""

from __future__ import annotations

import typing as _typing

from accelerators_neuron.simulation.xla import _cache


def parallel_compile(work_dir: str, cache_url: _typing.Any, num_parallel: int = 8) -> int | None:
    """Returns the number of graphs that failed, or None if there were none to compile. A failure does not raise."""
    folder = _cache.folder_of(cache_url.url)
    if folder is None:
        _cache.log(f"The simulator keeps no graphs in {cache_url.url}. To see them, name a local folder as the cache.")
    pending = _cache.pending(folder) if folder else []
    if not pending:
        return None
    failures = sum(not _cache.compile_entry(entry, work_dir) for entry in pending)
    _cache.log(f"Total graphs: {len(pending)}. Total failed compilations: {failures}")
    return failures

"""Compiling the graphs that an extraction run left in the XLA stack's cache."""

from __future__ import annotations

import functools
import importlib
import math
import os
import tempfile
from collections.abc import Callable, Mapping
from typing import Any, cast

from accelerators import AcceleratorError
from accelerators.plugin_utils import temporary_environ
from accelerators_neuron._cores import VISIBLE
from accelerators_neuron._flags import FLAGS, compiler_flags, compiler_option

EXTRACT = "NEURON_EXTRACT_GRAPHS_ONLY"
# AWS's neuron_parallel_compile sets the first. Ray sets all three.
EXTRACTION_ENV = {EXTRACT: "1", "NEURON_PARALLEL_COMPILE": "1", "NEURON_FALL_BACK_TO_NULL_NEFF": "1"}
_MEMORY_PER_COMPILER = 64 * 2**30  # As in AWS's neuron_parallel_compile.


def require_cache(env: Mapping[str, str]) -> None:
    if "--no_cache" in compiler_flags(env):
        raise AcceleratorError(f"{FLAGS} holds --no_cache, so the real run would compile everything again. Remove it.")


def compile_graphs(env: Mapping[str, str]) -> None:
    require_cache(env)
    cache_dir = compiler_option(env, "--cache_dir")
    with (
        # The import below refuses a rank's single core, and writes variables that later ranks must not inherit.
        temporary_environ({VISIBLE: None}),
        # AWS's default work folder is shared, and emptying it would break another job that is compiling.
        tempfile.TemporaryDirectory(prefix="neuron-precompile-") as work,
    ):
        try:
            parallel_compile = _import_compiler()
            # Without a folder, this reads NEURON_COMPILE_CACHE_URL and then takes the default, as the real run will.
            cache = importlib.import_module("libneuronxla.neuron_cc_cache").CacheUrl.get_cache_url(cache_dir)
            failures = parallel_compile(work, cache)
        except Exception as error:
            raise AcceleratorError(
                f"Could not compile the extracted graphs: {type(error).__name__}: {error}. Check that the cache can "
                "be written, and that torch-neuronx, libneuronxla and neuronx-cc come from one Neuron release."
            ) from error
    if failures:
        raise AcceleratorError(
            f"neuronx-cc failed on {failures} of the extracted graphs; its messages are above. The failures are cached "
            f"in {cache.url}: once their cause is fixed, add --retry_failed_compilation to {FLAGS}."
        )


def _import_compiler() -> Callable[..., Any]:
    try:
        module = importlib.import_module("torch_neuronx.parallel_compile.neuron_parallel_compile")
    except ModuleNotFoundError:
        module = importlib.import_module("libneuronxla.neuron_parallel_compile")  # Where Ray looks for it.
        return cast(Callable[..., Any], module.parallel_compile)
    # The function's own default of eight would exhaust the memory of a small instance.
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return functools.partial(module.parallel_compile, num_parallel=math.ceil(memory / _MEMORY_PER_COMPILER))

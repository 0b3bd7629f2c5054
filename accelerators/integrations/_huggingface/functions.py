"""Accelerate's free functions, redirected to our device and group.

Scripts and libraries bind them with `from accelerate.utils import gather`, often before this adapter is imported, so
replacing a module's attribute would miss them. Each function object gets a new body instead. It runs Accelerate's own
again once training has ended and Accelerate has built another state.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from types import FunctionType
from typing import Any

from accelerate import data_loader, utils
from accelerate.local_sgd import LocalSGD

from accelerators.integrations._huggingface import collectives, generators, loaders, models, saving, sharding, state

# Each replacement takes Accelerate's function, and then that function's arguments under their own names.
_REPLACEMENTS: dict[Callable[..., Any], Callable[..., Any]] = {
    utils.gather: collectives.gather,
    utils.gather_object: collectives.gather_object,
    utils.broadcast: collectives.broadcast,
    utils.broadcast_object_list: collectives.broadcast_object_list,
    utils.reduce: collectives.reduce,
    utils.pad_across_processes: collectives.pad_across_processes,
    utils.send_to_device: loaders.send_to_device,
    utils.set_seed: generators.set_seed,
    utils.synchronize_rng_state: generators.synchronize_rng_state,
    utils.synchronize_rng_states: generators.synchronize_rng_states,
    utils.extract_model_from_parallel: models.extract_model_from_parallel,
    utils.save: saving.save,
    data_loader.prepare_data_loader: loaders.prepare_data_loader,
    data_loader.skip_first_batches: loaders.skip_first_batches,
    LocalSGD.__init__: sharding.refuse_local_sgd,
}


@functools.cache
def redirect() -> None:
    for function, replacement in _REPLACEMENTS.items():
        # Inside the decorators, so that the checks of Accelerate's debug mode still run.
        _redirect(inspect.unwrap(function), replacement)


def _redirect(function: Any, replacement: Callable[..., Any]) -> None:
    stock = FunctionType(function.__code__, function.__globals__, function.__name__, function.__defaults__)
    stock.__kwdefaults__ = function.__kwdefaults__

    def choose(*args: Any, **kwargs: Any) -> Any:
        return replacement(stock, *args, **kwargs) if state.is_ours() else stock(*args, **kwargs)

    function.__signature__ = inspect.signature(function)
    function.__code__, function.__defaults__ = _body.__code__, None
    function.__kwdefaults__ = {"_accelerators_target": choose}


def _body(*args: Any, _accelerators_target: Callable[..., Any], **kwargs: Any) -> Any:
    # This runs with the globals of Accelerate's module, so its target comes as a default argument.
    return _accelerators_target(*args, **kwargs)

"""`ParallelModule`: what `data_parallel` and `shard` return. Unlike the rest of the protocol, this imports torch."""

from __future__ import annotations

import itertools
import pkgutil
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch

Blocks = type | tuple[type, ...] | Callable[[torch.nn.Module], bool]

_live: weakref.WeakValueDictionary[int, ParallelModule] = weakref.WeakValueDictionary()
_numbers = itertools.count()


class ParallelModule(torch.nn.Module):
    """A module whose `backward()` averages gradients over the ranks. Every wrapper of this library is an instance."""

    module: torch.nn.Module
    """The module that was wrapped."""

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        wrapper = _live[next(_numbers)] = super().__new__(cls)  # Here, since a copy does not run `__init__`.
        return wrapper

    def __getattr__(self, name: str) -> Any:
        """The module's public attributes, such as `generate` and `config`, are the wrapper's too."""
        try:
            return super().__getattr__(name)
        except AttributeError:
            # torch.compile would take a wrapper with the second for a module that it has compiled already.
            if name in ("module", "get_compiler_config") or name.startswith("_"):
                raise
        return getattr(self.module, name)

    def __setattr__(self, name: str, value: Any) -> None:
        """Assigning to such an attribute, as in `model.head = Linear(...)`, changes the module."""
        if name not in vars(self) and self._is_the_modules(name):
            setattr(self.module, name, value)
        else:
            super().__setattr__(name, value)

    def _is_the_modules(self, name: str) -> bool:
        is_own = name == "module" or name.startswith("_") or hasattr(type(self), name)
        return not is_own and hasattr(self, "module") and hasattr(self.module, name)

    @property
    def data_group(self) -> Any:
        """The `Group` of ranks with different batches: all, unless `shard` was given `tensor`, `context` or `mesh`."""
        # Found by name, because the runtime imports this package.
        return pkgutil.resolve_name("accelerators._runtime.layouts:data_group_of")(self)

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:  # type: ignore[override]
        """Also take the bare module's keys. `state` is a copy, from which torch loads the module next."""
        own = [key for key in state if key.startswith(prefix)]
        if "module" in self._modules and not any(key.startswith(f"{prefix}module.") for key in own):
            state.update({f"{prefix}module.{key.removeprefix(prefix)}": state.pop(key) for key in own})
        super()._load_from_state_dict(state, prefix, *args, **kwargs)

    def no_sync(self) -> AbstractContextManager[None]:
        """Accumulate gradients locally; run both passes inside. The first step outside averages the whole sum."""
        raise NotImplementedError


def live_wrappers() -> list[ParallelModule]:
    """The wrappers that this process still has, oldest first."""
    return [each for each in _live.values() if hasattr(each, "module")]

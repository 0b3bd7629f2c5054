"""Finding plugins, and calling each on its own so that one failure harms no other."""

from __future__ import annotations

import importlib
import os
import threading
from collections.abc import Callable, Mapping
from functools import cache, partial
from importlib import metadata
from typing import Any, TypeVar

import pluggy

from accelerators import hookspecs
from accelerators._utils.messages import describe

T = TypeVar("T")

DISABLE = "ACCELERATORS_DISABLE_PLUGINS"
_PROJECT = "accelerators"
_BUILT_IN = {"builtin": "accelerators.builtin", "launchers": "accelerators.launchers"}

lock = threading.RLock()
"""Guards loading plugins and everything cached from them."""

if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=lock._at_fork_reinit)  # type: ignore[attr-defined]


class Plugin:
    """One plugin with a pluggy manager of its own, since pluggy stops at the first that raises."""

    def __init__(self, name: str, load: Callable[[], object], distribution: Callable[[], str]) -> None:
        self.name = name
        self.failures: dict[str, str] = {}
        """Why it is broken, by the step that failed."""
        self._load = load
        self._distribution = distribution
        self._manager: pluggy.PluginManager | None = None

    @property
    def distribution(self) -> str:
        return self._distribution()

    @property
    def shipped(self) -> bool:
        return self.distribution == _PROJECT

    def collect(
        self, hook: str, kind: type[T], check: Callable[[T], object] | None = None, **arguments: Any
    ) -> list[T]:
        """What a hook returns; nothing, with the failure noted, if it raises, exits or returns nonsense."""
        manager = self._loaded()
        if manager is None:
            return []
        try:
            results = getattr(manager.hook, hook)(**arguments)
            if any(isinstance(result, str) for result in results):
                raise TypeError("it returned a string, not a list")
            items = [item for result in results for item in result]
            for item in items:
                if not isinstance(item, kind):
                    raise TypeError(f"it returned {item!r:.80}, which is not an instance of {kind.__name__}")
                if check:
                    check(item)
        except (Exception, SystemExit) as error:
            self.failures[hook] = f"failed in {hook}: {describe(error)}"
            return []
        self.failures.pop(hook, None)
        return items

    def _loaded(self) -> pluggy.PluginManager | None:
        with lock:
            if self._manager is None and not self.failures:
                manager = pluggy.PluginManager(_PROJECT)
                manager.add_hookspecs(hookspecs)
                try:
                    plugin = self._load()
                    manager.register(plugin, self.name)
                    manager.check_pending()
                    if not manager.get_hookcallers(plugin):
                        raise TypeError("it has no function marked with @accelerators.hookimpl")
                    self._manager = manager
                except (Exception, SystemExit) as error:
                    self.failures["load"] = f"failed to load: {describe(error)}"
            return self._manager


_registered: dict[int, Plugin] = {}


def register(plugin: object) -> None:
    """Add a plugin in this process only, for notebooks and tests: a module or an object with hook functions."""
    name = getattr(plugin, "__name__", type(plugin).__name__).lower()
    with lock:
        _registered.setdefault(id(plugin), Plugin(name, lambda: plugin, lambda: f"register({name})"))


def plugins(env: Mapping[str, str]) -> list[Plugin]:
    """Every plugin, less the entry points that this process or `env` disables."""
    disabled = f"{os.environ.get(DISABLE, '')},{env.get(DISABLE, '')}"
    skipped = {name.strip().lower() for name in disabled.split(",")}
    with lock:
        return [*_built_in(), *(each for each in _installed() if each.name not in skipped), *_registered.values()]


@cache
def _built_in() -> list[Plugin]:
    return [Plugin(name, partial(importlib.import_module, path), lambda: _PROJECT) for name, path in _BUILT_IN.items()]


@cache
def _installed() -> list[Plugin]:
    found = sorted(metadata.entry_points(group=_PROJECT), key=lambda entry: (entry.name, entry.value))
    return [Plugin(entry.name.lower(), entry.load, partial(_distribution_of, entry)) for entry in found]


def _distribution_of(entry: metadata.EntryPoint) -> str:
    return entry.dist.name if entry.dist else entry.module

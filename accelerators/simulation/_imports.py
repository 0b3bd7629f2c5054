"""Importing stand-ins under the vendor's module names."""

from __future__ import annotations

import importlib.util
from collections.abc import Mapping, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType


class StandInFinder:
    """Runs a stand-in's source as the vendor's module, so that its import has the vendor's side effects and timing."""

    def __init__(self, modules: Mapping[str, str]) -> None:
        self._modules = modules

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name in self._modules:
            source = importlib.util.find_spec(self._modules[name])
            if source is None or source.origin is None:
                raise ModuleNotFoundError(f"The stand-in {self._modules[name]} for {name} does not exist", name=name)
            return importlib.util.spec_from_file_location(name, source.origin, submodule_search_locations=[])
        if any(other.startswith(f"{name}.") for other in self._modules):
            return ModuleSpec(name, None, is_package=True)
        return None

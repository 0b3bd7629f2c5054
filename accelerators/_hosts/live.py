"""The machine that this process runs on."""

from __future__ import annotations

import ast
import builtins
import os
import stat
import sys
from collections.abc import Mapping
from functools import cached_property
from importlib import machinery, metadata

from accelerators import _environment
from accelerators.host import Host

_LONGEST_READ = 2**22


class LiveHost(Host):
    @property
    def env(self) -> Mapping[str, str]:
        return _environment.UserEnvironment()

    @cached_property
    def initial_env(self) -> Mapping[str, str]:
        return _environment.initial()

    @property
    def platform(self) -> str:
        return sys.platform

    @property
    def machine(self) -> str:
        # platform.machine() can start a process on Windows.
        return os.uname().machine if hasattr(os, "uname") else os.environ.get("PROCESSOR_ARCHITECTURE", "")

    @property
    def torch_build(self) -> Mapping[str, str]:
        return {key: value for key, value in self._torch_version_file.items() if key in ("cuda", "hip", "xpu")}

    def package_version(self, name: str) -> str | None:
        if name.lower() == "torch" and "__version__" in self._torch_version_file:
            return self._torch_version_file["__version__"]
        try:
            return metadata.version(name)
        except (metadata.PackageNotFoundError, OSError, ValueError, KeyError):
            return None

    def read(self, path: str) -> str | None:
        try:
            if not stat.S_ISREG(os.stat(path).st_mode):
                return None
            with open(path, "rb") as file:
                return file.read(_LONGEST_READ).decode(errors="replace")
        except (OSError, ValueError):
            return None

    def list(self, path: str) -> builtins.list[str]:
        try:
            return sorted(os.listdir(path))
        except (OSError, ValueError):
            return []

    def resolve(self, path: str) -> str | None:
        return os.path.realpath(path) if self.exists(path) else None

    def exists(self, path: str) -> bool:
        return os.path.exists(path)

    def accessible(self, path: str) -> bool:
        try:
            is_node = stat.S_ISCHR(os.stat(path).st_mode)
        except (OSError, ValueError):
            return False
        return os.access(path, os.R_OK | os.W_OK if is_node else os.R_OK)

    @cached_property
    def _torch_version_file(self) -> dict[str, str]:
        """The strings that `torch/version.py` assigns. The metadata of a CUDA wheel does not say that it is one."""
        spec = machinery.PathFinder.find_spec("torch")
        if spec is None or spec.origin is None:
            return {}
        try:
            statements = ast.parse(self.read(os.path.join(os.path.dirname(spec.origin), "version.py")) or "").body
        except (SyntaxError, ValueError):
            return {}
        found = {}
        for statement in statements:
            match statement:
                case (
                    ast.Assign(targets=[ast.Name(id=name)], value=ast.Constant(value=str(value)))
                    | ast.AnnAssign(target=ast.Name(id=name), value=ast.Constant(value=str(value)))
                ):
                    found[name] = value
        return found


LIVE_HOST = LiveHost()

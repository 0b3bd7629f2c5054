"""A snapshot's files, folders and symbolic links, looked up as Linux would."""

from __future__ import annotations

import builtins
import posixpath
from collections import defaultdict
from collections.abc import Iterable, Mapping

from accelerators.errors import SnapshotError

_MOST_LINKS = 40  # As in Linux.


class FileTree:
    def __init__(self, files: Mapping[str, str], links: Mapping[str, str], denied: Iterable[str]) -> None:
        self._links: dict[str, str] = {}
        # Shortest first, since a link may lie in a folder that is reached through another.
        for path in sorted(links, key=len):
            folder, name = posixpath.split(path.rstrip("/"))
            self._links[posixpath.join(self._stored_path(folder), name)] = links[path]
        targets = [self._stored_path(path) for path in self._links]
        self._files = {self._stored_path(path): text for path, text in files.items()}
        self._denied = {self._stored_path(path) for path in denied}
        self._folders: dict[str, set[str]] = defaultdict(set)
        self._paths = {"/"}
        for path in (*self._files, *self._links, *targets, *self._denied):
            while path not in self._paths:
                self._paths.add(path)
                path, name = posixpath.split(path)
                self._folders[path].add(name)

    def read(self, path: str) -> str | None:
        return self._files.get(self.resolve(path) or "") if self.accessible(path) else None

    def list(self, path: str) -> builtins.list[str]:
        return sorted(self._folders.get(self.resolve(path) or "", ())) if self.accessible(path) else []

    def resolve(self, path: str) -> str | None:
        real = self._follow(path) if path else None
        return real if real in self._paths else None

    def accessible(self, path: str) -> bool:
        real = self.resolve(path)
        return real is not None and real not in self._denied

    def _stored_path(self, path: str) -> str:
        real = self._follow(path)
        if real is None:
            raise SnapshotError(f"the links at {path!r} form a loop. Remove one of them")
        return real

    def _follow(self, path: str) -> str | None:
        real, pending, followed = "/", path.split("/")[::-1], 0
        while pending:
            name = pending.pop()
            if name == "..":
                real = posixpath.dirname(real)
            elif name not in ("", "."):
                real = posixpath.join(real, name)
                if real in self._links:
                    followed += 1
                    if followed > _MOST_LINKS:
                        return None
                    pending += self._links[real].split("/")[::-1]
                    real = "/"
        return real

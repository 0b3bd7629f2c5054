"""Reading host snapshots, format 1."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

from accelerators.errors import SnapshotError
from accelerators.host._file_tree import FileTree

VERSION = 1
_LARGEST_FILE = 16 * 2**20
_LONGEST_PATH = 4096


class Snapshot(NamedTuple):
    platform: str
    machine: str
    env: dict[str, str]
    initial_env: dict[str, str]
    packages: dict[str, str]
    torch_build: dict[str, str]
    files: FileTree
    simulated_device: str | None

    def package_version(self, name: str) -> str | None:
        return self.packages.get(_normalise_package(name))


def _normalise_package(name: str) -> str:
    return re.sub(r"[-_.]+", "-", name).lower()


@contextmanager
def replaying(source: str) -> Iterator[None]:
    """Make an error of the functions below name the snapshot."""
    try:
        yield
    except SnapshotError as error:
        raise SnapshotError(f"Cannot replay {source}: {error}.") from None


def read_json(path: str | os.PathLike[str]) -> object:
    try:
        with open(os.path.expanduser(path), "rb") as file:
            content = file.read(_LARGEST_FILE + 1)
    except (OSError, ValueError) as error:
        raise SnapshotError(getattr(error, "strerror", None) or str(error)) from None
    remedy = "Write it again with `accelerators doctor --capture FILE`"
    if len(content) > _LARGEST_FILE:
        raise SnapshotError(f"it is larger than 16 MiB. {remedy}")
    if not content.strip():
        raise SnapshotError(f"it is empty. {remedy}")
    try:
        # Given bytes, json detects a BOM, UTF-16 and UTF-32.
        return json.loads(content)
    except (ValueError, RecursionError) as error:
        raise SnapshotError(f"it is not valid JSON ({error}). {remedy}") from None


def parse(snapshot: object) -> Snapshot:
    if not isinstance(snapshot, Mapping):
        raise SnapshotError(f"it must be a JSON object, not {type(snapshot).__name__}")
    version = snapshot.get("version")
    version = VERSION if str(version) in ("1", "1.0") else version  # As an editor or a converter may write it.
    if type(version) is not int or version < 1:
        raise SnapshotError(f'its "version" is {version!r}, but must be {VERSION}')
    if version > VERSION:
        raise SnapshotError(f"it has version {version}, and this release reads version {VERSION}. Upgrade accelerators")
    if "devices" in snapshot and "selected" in snapshot:
        raise SnapshotError(
            "it is a `doctor --json` report. Write a snapshot with `accelerators doctor --capture FILE`"
        )
    env, files, links = (_table(snapshot, key) for key in ("env", "files", "links"))
    denied = _field(snapshot, "denied", list, [])
    for path in (*files, *links, *links.values(), *denied):
        if not isinstance(path, str) or not path.startswith("/") or len(path) > _LONGEST_PATH:
            raise SnapshotError(f"{path!r:.80} is not an absolute path of at most {_LONGEST_PATH} characters")
    return Snapshot(
        platform=_field(snapshot, "platform", str, "linux"),
        machine=_field(snapshot, "machine", str, "x86_64"),
        env=env,
        initial_env=env if snapshot.get("initial_env") is None else _table(snapshot, "initial_env"),
        packages={_normalise_package(name): version for name, version in _table(snapshot, "packages").items()},
        torch_build=_table(snapshot, "torch_build"),
        files=FileTree(files, links, denied),
        simulated_device=_field(snapshot, "simulated", str, None),
    )


def _field(snapshot: Mapping[str, Any], key: str, kind: type, default: Any) -> Any:
    value = snapshot.get(key)
    if value is not None and not isinstance(value, kind):
        expected = "a string" if kind is str else "a list" if kind is list else "an object"
        raise SnapshotError(f'its "{key}" must be {expected}, not {value!r:.80}')
    return default if value is None else value


def _table(snapshot: Mapping[str, Any], key: str) -> dict[str, str]:
    """An object of strings. People write `"RANK": 1` by hand, and null for what is unset."""
    table = {name: value for name, value in _field(snapshot, key, Mapping, {}).items() if value is not None}
    for name, value in table.items():
        if not isinstance(name, str) or type(value) not in (str, int):
            raise SnapshotError(f'in its "{key}", {name!r:.80} must be a string, not {value!r:.80}')
    return {name: str(value) for name, value in table.items()}

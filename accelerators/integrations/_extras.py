"""The error for a framework that is not installed, or is too old."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib import metadata

from accelerators import AcceleratorError


class MissingExtraError(AcceleratorError, ModuleNotFoundError):
    """Also an ImportError, so that the usual guard around an optional import works."""


@contextmanager
def needs_extra(extra: str) -> Iterator[None]:
    """Surround an adapter's imports of its framework, so that a missing package names the extra that brings it."""
    remedy = f"Install it with `pip install 'accelerators[{extra}]'`."
    # An older release would import, and fail only once training is under way.
    for name, found, oldest in _too_old(extra):
        raise MissingExtraError(f"This adapter needs {name} {oldest} or later, but found {found}. {remedy}", name=name)
    try:
        yield
    except MissingExtraError:
        raise
    except ModuleNotFoundError as error:
        raise MissingExtraError(
            f"This adapter needs {extra}, which cannot be imported: {str(error).rstrip('.')}. {remedy}",
            name=error.name,
        ) from error


def _too_old(extra: str) -> Iterator[tuple[str, str, str]]:
    """The installed packages that are below the extra's own bounds, with their versions and those bounds."""
    pattern = re.compile(rf"([\w-]+).*?>=([\d.]+).*extra == .{extra}.$")
    with suppress(metadata.PackageNotFoundError):
        for name, oldest in (
            each.groups() for each in map(pattern.match, metadata.requires("accelerators") or []) if each
        ):
            if _release(found := metadata.version(name)) < _release(oldest):
                yield name, found, oldest


def _release(version: str) -> list[int]:
    return [int(part) for part in re.findall(r"\d+", version)]

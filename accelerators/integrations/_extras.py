"""The error for a framework that is not installed, or is too old."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib import metadata

from accelerators import AcceleratorError
from accelerators.plugin_utils import release


class MissingExtraError(AcceleratorError, ModuleNotFoundError):
    """Also an ImportError, so that the usual guard around an optional import works."""


@contextmanager
def needs_extra(extra: str) -> Iterator[None]:
    """Surround an adapter's imports of its framework, so that a missing package names the extra that brings it."""
    remedy = f"Install it with `pip install 'accelerators[{extra}]'`."
    _require_bounds(extra, remedy)
    try:
        yield
    except MissingExtraError:
        raise
    except ModuleNotFoundError as error:
        raise MissingExtraError(
            f"This adapter needs {extra}, which cannot be imported: {str(error).rstrip('.')}. {remedy}",
            name=error.name,
        ) from error


def _require_bounds(extra: str, remedy: str) -> None:
    """A release below the extra's own bounds would import, and fail only once training is under way."""
    pattern = re.compile(rf"([\w-]+).*?>=([\d.]+).*extra == .{extra}.$")
    with suppress(metadata.PackageNotFoundError):
        for bound in filter(None, map(pattern.match, metadata.requires("accelerators") or [])):
            name, oldest = bound.groups()
            found = metadata.version(name)
            if release(found) < release(oldest):
                message = f"This adapter needs {name} {oldest} or later, but found {found}. {remedy}"
                raise MissingExtraError(message, name=name)

"""The error for a framework that is not installed."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from accelerators import AcceleratorError


class MissingExtraError(AcceleratorError, ModuleNotFoundError):
    """Also an ImportError, so that the usual guard around an optional import works."""


@contextmanager
def needs_extra(extra: str) -> Iterator[None]:
    """Surround an adapter's imports of its framework, so that a missing package names the extra that brings it."""
    try:
        yield
    except MissingExtraError:
        raise
    except ModuleNotFoundError as error:
        raise MissingExtraError(
            f"This adapter needs {extra}, which cannot be imported: {str(error).rstrip('.')}. "
            f"Install it with `pip install 'accelerators[{extra}]'`.",
            name=error.name,
        ) from error

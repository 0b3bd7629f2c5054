"""Checked tables of the private members that code needs from another package.

A private member can be renamed in any release, and an override of it then does nothing. `require` makes that an error.
"""

from __future__ import annotations

import functools
import inspect
import pkgutil
from collections.abc import Iterable
from dataclasses import dataclass
from importlib import metadata
from types import CodeType

from accelerators.errors import AcceleratorError
from accelerators.plugin_utils import release

__all__ = ["Private", "installed", "require"]

# The oldest and the newest release of each package on which the tests have passed.
TESTED = {
    "accelerate": ("1.8.0", "1.16.0"),
    "datasets": ("5.2.0", "5.2.0"),
    "lightning": ("2.5.0", "2.6.6"),
    "peft": ("0.22.0", "0.22.0"),
    "pytorch-lightning": ("2.5.0", "2.6.6"),
    "ray": ("2.51.1", "2.61.0"),
    "s3fs": ("2026.9.0", "2026.9.0"),
    "torch": ("2.5.0", "2.16.0"),
    "torch-xla": ("2.9.0", "2.9.0"),
    "torchmetrics": ("1.9.0", "1.9.0"),
    "transformers": ("4.55.0", "5.27.1"),
}


class FrameworkChangedError(AcceleratorError, ImportError):
    """Also an ImportError, so that the usual guard around an optional import works."""


@dataclass(frozen=True)
class Private:
    """A member that is called, read, overridden or replaced.

    Attributes:
        path: Where it is defined, as `module:Class.member`.
        uses: Names that its code must still mention. This covers attributes of instances, which no class shows, and
            methods that we override, which do nothing once the framework stops calling them.
        since: The first release that has it.
        before: The first release that no longer has it.
    """

    path: str
    uses: tuple[str, ...] = ()
    since: str = "0"
    before: str | None = None


@functools.cache
def _release(package: str) -> tuple[int, ...]:
    return release(metadata.version(package))


def installed(package: str, *, since: str = "0", before: str | None = None) -> bool:
    """Whether the installed release of a package lies in that range."""
    late_enough = since == "0" or _release(package) >= release(since)
    return late_enough and (before is None or _release(package) < release(before))


def require(package: str, table: Iterable[Private]) -> None:
    """Raise unless the installed release has every member of the table that is meant for it."""
    wanted = (member for member in table if installed(package, since=member.since, before=member.before))
    if missing := [name for member in wanted for name in _missing(member)]:
        oldest, newest = TESTED[package]
        raise FrameworkChangedError(
            f"accelerators needs {', '.join(missing)}, which {package} {metadata.version(package)} does not have. It "
            f"was tested with {package} {oldest} to {newest}. Upgrade accelerators, or run "
            f"`pip install '{package}<={newest}'`.",
            name=package,
        )


def _missing(member: Private) -> list[str]:
    name = member.path.replace(":", ".")
    try:
        found = pkgutil.resolve_name(member.path)
    except (AttributeError, ModuleNotFoundError):
        return [name]
    if not member.uses:
        return []
    function = inspect.unwrap(getattr(found, "fget", None) or getattr(found, "func", found))
    mentioned = _names(function.__code__)
    return [f"{used} in {name}" for used in member.uses if used not in mentioned]


def _names(code: CodeType) -> set[str]:
    inner = (_names(each) for each in code.co_consts if isinstance(each, CodeType))
    return set(code.co_names).union(*inner)

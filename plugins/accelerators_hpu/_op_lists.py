"""Reading users' operator lists for autocast leniently, and writing them in the vendor's strict format."""

from __future__ import annotations

import atexit
import codecs
import os
import re
from collections.abc import Iterable
from contextlib import suppress

from accelerators import ArgumentError

_LARGEST_FILE = 2**20
_NAME = re.compile(r"(?:aten::|torch\.ops\.aten\.|torch\.nn\.functional\.|torch\.|aten\.)?([a-z_][a-z0-9_]*)")


def read_names(names: Iterable[str], origin: str) -> list[str]:
    try:
        entries = list(names)
    except TypeError:
        raise ArgumentError(f"{origin} is {names!r:.80}. Give a list of operator names, or a file's path.") from None
    places = {f"{origin}[{index}]": entry for index, entry in enumerate(entries)}
    for place, entry in places.items():
        if not isinstance(entry, str):
            raise ArgumentError(f"{place} is {entry!r:.80}, not a string. Give the operator's name, such as 'addmm'.")
    return _parse(places)


def read_file(path: str | os.PathLike[str], origin: str) -> list[str]:
    lines = _decode(read_bytes(path, origin)).splitlines()
    return _parse({f"Line {number} of {path} ({origin})": line for number, line in enumerate(lines, 1)})


def read_bytes(path: str | os.PathLike[str], origin: str) -> bytes:
    try:
        with open(os.path.expanduser(path), "rb") as file:
            content = file.read(_LARGEST_FILE + 1)
    except (OSError, ValueError) as error:
        raise ArgumentError(
            f"{origin} names the file {os.fspath(path)!r:.200}, which cannot be read "
            f"({getattr(error, 'strerror', None) or error}). Give the path of a file with one operator a line, "
            "or pass a list of names to accelerators_hpu.configure()."
        ) from error
    if len(content) > _LARGEST_FILE:
        raise ArgumentError(f"{path} ({origin}) is over 1 MiB, so it is no list of operators. Check the path.")
    return content


def as_vendor_sees(path: str) -> set[str] | None:
    """The vendor splits at line feeds and trims nothing. None if it could not read the file."""
    try:
        with open(path, "rb") as file:
            return set(file.read(_LARGEST_FILE).decode(errors="replace").split("\n")) - {""}
    except OSError:
        return None


def publish(names: Iterable[str]) -> str:
    """The path of a file with those names, which child processes can read too and which ends with this process."""
    if hasattr(os, "memfd_create") and os.path.isdir("/proc/self/fd"):
        # Held in memory, so that not even a killed process leaves it behind.
        descriptor = os.memfd_create("hpu-autocast-ops")
        path = f"{os.path.realpath('/proc/self')}/fd/{descriptor}"
    else:
        import tempfile

        descriptor, path = tempfile.mkstemp(prefix="hpu-autocast-ops-")
        atexit.register(_remove, descriptor, path, os.getpid())
    with open(descriptor, "wb", closefd=False) as file:
        file.writelines(f"{name}\n".encode() for name in names)
    return path


def _remove(descriptor: int, path: str, owner: int) -> None:
    if os.getpid() == owner:
        with suppress(OSError):
            os.close(descriptor)
            os.remove(path)


def _decode(content: bytes) -> str:
    """Names are ASCII, so a stray byte either stands in a comment or is refused with its line."""
    if content.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        encoding = "utf-32"
    elif content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        encoding = "utf-16"
    elif b"\0" in content[:2]:
        encoding = "utf-16-be" if content[0] == 0 else "utf-16-le"
    else:
        with suppress(UnicodeDecodeError):
            return content.decode("utf-8")
        encoding = "cp1252"
    return content.decode(encoding, errors="replace")


def _parse(lines: dict[str, str]) -> list[str]:
    names = []
    for place, text in lines.items():
        # Files that were joined have a byte order mark in the middle, and Ctrl-Z ends some from Windows.
        uncommented = re.sub("#.*|[\ufeff\u200b\x1a]", "", text)
        for cell in re.split("[,;\t\r\n]", uncommented):
            if entry := cell.strip().strip("\"'").strip():
                if not (match := _NAME.fullmatch(entry.lower())):
                    raise ArgumentError(
                        f"{place} has {entry!r:.80}, which is not an operator's name. "
                        "Write one name a line, such as addmm or layer_norm, and start comments with #."
                    )
                names.append(match[1])
    return list(dict.fromkeys(names))

"""Opening a checkpoint's file, on a local path or at a URL."""

from __future__ import annotations

import errno
import io
import os
import shutil
import stat
import uuid
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO, cast

_PORTION = 16 * 2**20


class _StreamingFile(io.FileIO):
    """Sends its bytes on to the disk as they come, so that fsync has little to do and the page cache stays small."""

    _unsent = 0

    def write(self, content: Any, /) -> int:
        written = super().write(memoryview(content)[:_PORTION])
        self._unsent += written
        if self._unsent >= _PORTION:
            self._unsent = 0
            with suppress(AttributeError, OSError):
                os.posix_fadvise(self.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        return written


def reading(location: str) -> AbstractContextManager[BinaryIO]:
    if path := _local_path(location):
        return path.open("rb")
    filesystem, name = _remote(location)
    return cast(BinaryIO, filesystem.open(name, "rb"))


@contextmanager
def replacing(location: str) -> Iterator[BinaryIO]:
    """A file that takes the place of the old one only if the block completes."""
    path = _local_path(location)
    if path is None:
        filesystem, name = _remote(location)
        with filesystem.transaction, filesystem.open(name, "wb") as file:
            yield file
    elif path.exists() and not path.is_file():
        # Renaming would replace /dev/null itself. A folder fails here, with the right message.
        with path.open("wb") as file:
            yield file
    else:
        with _replacing_file(path) as file:
            yield file


def _local_path(location: str) -> Path | None:
    """With links followed, so that saving to `latest.pt` keeps it a link."""
    name = location.removeprefix("file://")
    return None if "://" in name else Path(os.path.realpath(os.path.expanduser(name)))


def _remote(url: str) -> tuple[Any, str]:
    from fsspec.core import url_to_fs

    filesystem, name = url_to_fs(url)
    return filesystem, name


@contextmanager
def _replacing_file(path: Path) -> Iterator[BinaryIO]:
    if path.exists() and not os.access(path, os.W_OK):
        raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))
    if not path.parent.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name[:40]}.{uuid.uuid4().hex[:12]}.partial")
    try:
        unnamed = _open_unnamed(path.parent)
        with unnamed or io.BufferedRandom(_StreamingFile(partial, "x+")) as file:
            yield file
            _flush(file)
            if unnamed:
                _give_name(unnamed, partial)
        with suppress(OSError):
            partial.chmod(stat.S_IMODE(path.stat().st_mode))
        partial.replace(path)
    except BaseException:
        with suppress(OSError):
            partial.unlink()
        raise
    with suppress(OSError), _opened_folder(path.parent) as folder:
        os.fsync(folder)


def _open_unnamed(folder: Path) -> BinaryIO | None:
    """The kernel removes such a file even if the writer is killed. Not every file system has them."""
    try:
        return io.BufferedRandom(_StreamingFile(os.open(folder, os.O_TMPFILE | os.O_RDWR, 0o666), "r+"))
    except (AttributeError, OSError):
        return None


def _give_name(unnamed: BinaryIO, path: Path) -> None:
    try:
        with _opened_folder(path.parent) as folder:
            # Only with a folder's descriptor does os.link follow the link in /proc.
            os.link(f"/proc/self/fd/{unnamed.fileno()}", path.name, dst_dir_fd=folder)
    except OSError:
        unnamed.seek(0)
        with path.open("xb") as copy:
            shutil.copyfileobj(unnamed, copy)
            _flush(copy)


def _flush(file: BinaryIO) -> None:
    file.flush()
    os.fsync(file.fileno())


@contextmanager
def _opened_folder(path: Path) -> Iterator[int]:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)

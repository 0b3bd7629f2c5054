"""Stands in for the package `libtpu`, which only says where the library is (libtpu/__init__.py)."""

import os


def get_library_path() -> str:
    """No such file exists, so nothing can load it."""
    return os.path.join(os.path.dirname(__file__), "libtpu.so")


def configure_library_path() -> None:
    if not os.environ.get("TPU_LIBRARY_PATH"):
        os.environ["TPU_LIBRARY_PATH"] = get_library_path()


configure_library_path()

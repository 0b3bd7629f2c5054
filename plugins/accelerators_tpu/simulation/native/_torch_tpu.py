"""Stands in for `torch_tpu`, after torch_tpu/__init__.py."""

import importlib

importlib.import_module("libtpu").configure_library_path()
importlib.import_module("torch_tpu._loader")

"""Stands in for `habana_frameworks.torch`, after torch/__init__.py. Importing any part of the bridge runs this."""

import importlib
import os

os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
vars(importlib.import_module("habana_frameworks.autoload"))["is_loaded"] = True
importlib.import_module("torch")
importlib.import_module("habana_frameworks.torch.activity_profiler")
importlib.import_module("habana_frameworks.torch.core")
importlib.import_module("habana_frameworks.torch.distributed.hccl")

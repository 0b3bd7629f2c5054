"""The `shard` argument, which may come from a command line or a YAML file, and goes into JSON and pickles."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping
from typing import Any

import torch

from accelerators import ArgumentError

_WORDS = dict.fromkeys(("true", "yes", "1"), True) | dict.fromkeys(("false", "no", "0", "none", ""), False)


class ShardOptions(dict[str, Any]):
    """Pickles as plain values, so that a lambda or a mesh cannot stop a checkpoint from being written."""

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return dict, (self.plain(),)

    def __deepcopy__(self, memo: object = None) -> ShardOptions:
        return ShardOptions(self)

    __copy__ = __deepcopy__

    def plain(self) -> dict[str, Any]:
        return {name: _plain(value) for name, value in self.items()}

    def resolved(self) -> dict[str, Any]:
        """As `Device.shard` takes them: with a dtype and a test of blocks in place of their names."""
        options = dict(self)
        if isinstance(dtype := options.get("dtype"), str):
            options["dtype"] = _dtype_named(dtype)
        blocks = options.get("blocks")
        names = blocks.split(",") if isinstance(blocks, str) else blocks
        if isinstance(names, list | tuple) and all(isinstance(name, str) for name in names):
            wanted = {name.strip().lower() for name in names}

            def is_block(module: torch.nn.Module) -> bool:
                return any(kind.__name__.lower() in wanted for kind in type(module).__mro__)

            is_block.__name__ = repr(blocks)
            options["blocks"] = is_block
        return options


def parse(value: object) -> bool | ShardOptions:
    if isinstance(value, str):
        try:
            value = _WORDS[word] if (word := value.strip().lower()) in _WORDS else json.loads(value)
        except ValueError:
            raise _bad(value) from None
    if value is None or isinstance(value, bool):
        return bool(value)
    if not isinstance(value, Mapping):
        raise _bad(value)
    options = ShardOptions(value)
    options.resolved()  # A misspelt dtype is refused before the model is loaded.
    return options or True


def _bad(value: object) -> ArgumentError:
    return ArgumentError(
        f"shard is {value!r}, but must be True, False or a dict of device.shard's options. "
        """On a command line, write --shard, or JSON such as --shard '{"replicas": 2}'."""
    )


def _dtype_named(name: str) -> torch.dtype:
    word = name.strip().lower().removeprefix("torch.")
    dtype = getattr(torch, {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32"}.get(word, word), None)
    if not isinstance(dtype, torch.dtype):
        raise ArgumentError(f"shard's dtype is {name!r}, which is no dtype. Use bfloat16, float16 or float32.")
    return dtype


def _plain(value: Any) -> Any:
    if value is None or isinstance(value, bool | int | str):
        return value
    if isinstance(value, list | tuple):
        return [_plain(each) for each in value]
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    return value.__name__ if isinstance(value, type) else str(value).removeprefix("torch.")

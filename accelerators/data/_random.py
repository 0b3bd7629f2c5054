"""Lending the host's global generators to a sampler or a data set, and giving them back untouched.

User code draws from `random`, NumPy and torch's CPU generator. If those draws came from the rank's own streams, then
prefetching would shift every later dropout, and a resumed run could not repeat them.
"""

from __future__ import annotations

import ctypes
import hashlib
import random
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeVar

import torch

try:
    import numpy
except ImportError:
    numpy = None  # type: ignore[assignment]

T = TypeVar("T")

_MT19937_BYTES = 625 * 4  # 624 words and a position.
_python_generator: Any = random.random.__self__  # type: ignore[attr-defined]
# Its C struct after the object's header. getstate() makes 625 integers, and two calls cost a fifth of a small batch.
_python_bytes = (ctypes.c_char * (random.Random.__mro__[1].__basicsize__ - object.__basicsize__)).from_address(
    id(_python_generator) + object.__basicsize__
)


def derive_seed(*parts: object) -> int:
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=7).digest(), "little")


def seed_globals(seed: int) -> None:
    random.seed(seed)
    # Not torch.manual_seed, which also seeds the device.
    torch.default_generator.manual_seed(seed)
    if numpy:
        # From one seed, NumPy and torch would produce the same bits.
        numpy.random.seed((seed + 2**31) % 2**32)


def on_cpu() -> AbstractContextManager[Any]:
    """Undo `torch.set_default_device`, under which torch's samplers cannot use a CPU generator."""
    return nullcontext() if torch.get_default_device().type == "cpu" else torch.device("cpu")


class Seeded:
    """Inside the block, the global generators start from this seed."""

    def __init__(self, seed: int) -> None:
        self._seed = seed

    def __enter__(self) -> None:
        self._outer = _take()
        seed_globals(self._seed)

    def __exit__(self, *error: object) -> None:
        _put(self._outer)


class SeededIfDrawing:
    """Calls a function as under `Seeded`. Seeding costs as much as a small batch, and most data sets never draw.

    So once a call has drawn nothing, the next ones are only watched. One that draws after all is undone and repeated.
    """

    def __init__(self) -> None:
        self._draws: bool | None = None

    def __call__(self, function: Callable[[], T], seed: int) -> T:
        if self._draws is False:
            before = _peek()
            result = function()
            if _peek() == before:
                return result
            _undo(before)
            self._draws = True
        with Seeded(seed):
            seeded = None if self._draws else _peek()
            result = function()
            # A generator that cannot be watched counts as drawn from.
            self._draws = self._draws or _peek() != seeded or bool(numpy and _numpy_address() is None)
        return result


class Continued:
    """Inside the block, the global generators go on from where the last block left them."""

    def __init__(self, seed: int, state: Any = None) -> None:
        self._seed, self.state = seed, state

    def __enter__(self) -> None:
        self._outer = _take()
        if self.state is None:
            seed_globals(self._seed)
        else:
            _put(self.state)

    def __exit__(self, *error: object) -> None:
        self.state = _take()
        _put(self._outer)


def _peek() -> tuple[Any, ...]:
    """The generators' states, in a form that is quick to compare."""
    state, address = torch.default_generator.get_state(), numpy and _numpy_address()
    words = address and ctypes.string_at(address, _MT19937_BYTES)
    return _python_bytes.raw, _python_generator.gauss_next, ctypes.string_at(state.data_ptr(), state.nbytes), words


def _undo(peeked: tuple[Any, ...]) -> None:
    _python_bytes.raw, _python_generator.gauss_next, torch_state, words = peeked
    torch.default_generator.set_state(torch.frombuffer(bytearray(torch_state), dtype=torch.uint8))
    if words:
        _put_numpy((words, None))


def _take() -> tuple[Any, ...]:
    """The generators' states. The caller must seed or set them next, because NumPy's is disturbed."""
    return random.getstate(), torch.default_generator.get_state(), _take_numpy() if numpy else None


def _put(state: tuple[Any, ...]) -> None:
    (version, words, gauss), torch_state, numpy_state = state
    random.setstate((version, tuple(words), gauss))
    torch.default_generator.set_state(torch_state.cpu())
    if numpy and numpy_state:
        _put_numpy(numpy_state)


def _take_numpy() -> Any:
    # get_state() and set_state() copy word by word, and together take longer than loading a small batch.
    if (address := _numpy_address()) is None:
        return numpy.random.get_state(legacy=False)
    words = ctypes.string_at(address, _MT19937_BYTES)
    # Normal values are made in pairs. If this one moves no word, it was the spare one, which is part of the state.
    normal = numpy.random.standard_normal()
    return words, normal if ctypes.string_at(address, _MT19937_BYTES) == words else None


def _put_numpy(state: Any) -> None:
    if isinstance(state, dict):
        numpy.random.set_state(state)
    elif (address := _numpy_address()) is not None:
        words, spare = state
        numpy.random.seed(0)  # Forgets a spare normal value.
        ctypes.memmove(address, words, min(len(words), _MT19937_BYTES))
        if spare is not None:
            parts: Any = numpy.random.get_state()
            numpy.random.set_state((parts[0], parts[1], parts[2], 1, spare))


def _numpy_address() -> int | None:
    """Where the global generator keeps its state, if it is the usual Mersenne Twister and NumPy is 1.24 or later."""
    generator = getattr(numpy.random, "get_bit_generator", lambda: None)()
    return int(generator.ctypes.state_address) if type(generator) is numpy.random.MT19937 else None

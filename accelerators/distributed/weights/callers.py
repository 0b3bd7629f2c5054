"""What the code that calls `shard` did to a module on `meta` after its constructor, read from its bytecode."""

from __future__ import annotations

import inspect
from collections.abc import Iterator
from types import CodeType, FrameType, FunctionType

from torch import nn

from accelerators.distributed.weights.constructors import Statement, is_followed, statements_of, words


def written_by_callers(module: nn.Module) -> Iterator[tuple[str, str]]:
    """The parameters that were initialised in a way that left no trace, each with the code that did it."""
    names, loops = [name for name, _ in module.named_parameters(remove_duplicate=False)], set()
    last_words = {words(name)[-1] for name in names}
    for statement in _statements_before_call(module):
        if {"parameters", "named_parameters"}.intersection(statement.names):
            loops.add(statement.function)
        # `noise.data.normal_()` is about something else, unless it stands in a loop over the parameters.
        if statement.initializes_unseen and (statement.function in loops or last_words.intersection(statement.names)):
            culprit = "The script" if statement.function == "<module>" else f"{statement.function}()"
            yield from ((name, culprit) for name in statement.written(names))


def _statements_before_call(module: object) -> Iterator[Statement]:
    """The callers' statements up to their calls, and those of the functions that these mention, as in `apply(init)`."""
    frames = list(_callers(module))
    seen = {frame.f_code for frame in frames}
    for frame in frames:
        pending: list[tuple[CodeType, int | None, dict[str, object]]]
        pending = [(frame.f_code, frame.f_lasti, {**frame.f_globals, **frame.f_locals})]
        for code, end, variables in pending:
            for statement in statements_of(code, code.co_name, end=end):
                yield statement
                for function in map(variables.get, statement.names):
                    if isinstance(function, FunctionType) and is_followed(function) and function.__code__ not in seen:
                        seen.add(function.__code__)
                        pending.append((function.__code__, None, {**variables, **function.__globals__}))


def _callers(module: object) -> Iterator[FrameType]:
    """The frames outside this library that hold the module in a variable, or that may have passed it on."""
    frame, passes_it = inspect.currentframe(), True
    while frame := frame and frame.f_back:
        if frame.f_globals.get("__name__", "").partition(".")[0] not in ("accelerators", "contextlib"):
            holds_it = any(each is module for each in frame.f_locals.values())
            if passes_it or holds_it:
                yield frame
            passes_it = any(frame.f_locals.get(name) is module for name in inspect.getargs(frame.f_code).args)

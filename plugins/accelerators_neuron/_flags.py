"""The options in NEURON_CC_FLAGS that matter before the compiler runs."""

from __future__ import annotations

import shlex
from collections.abc import Mapping

from accelerators import Status
from accelerators.plugin_utils import unusable

FLAGS = "NEURON_CC_FLAGS"


def compiler_flags(env: Mapping[str, str]) -> list[str]:
    text = env.get(FLAGS, "")
    try:
        return shlex.split(text)
    except ValueError as error:
        reason = f"{FLAGS}={text!r:.200} cannot be split into options: {error}"
        raise unusable(Status.broken, reason, "Quote it as for a shell.") from None


def compiler_option(env: Mapping[str, str], *names: str) -> str | None:
    """The value of `NAME=VALUE` or `NAME VALUE`. AWS reads them with argparse, so the last one wins."""
    words, value = compiler_flags(env), None
    for word, following in zip(words, [*words[1:], ""], strict=False):
        name, equals, attached = word.partition("=")
        if name in names:
            value = attached if equals else following
            if not value or (not equals and value.startswith("-")):
                raise unusable(Status.broken, f"{name} in {FLAGS} has no value", f"Write {name}=VALUE, or remove it.")
    return value

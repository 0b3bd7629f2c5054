"""Fills the command-line reference from the commands' own help."""

from __future__ import annotations

import contextlib
import io
import os
import re
from typing import Any

from accelerators.cli import _parser


def on_page_markdown(markdown: str, **_: Any) -> str:
    return re.sub(r"<!-- help: (\w+) -->", lambda found: f"```text\n{_help(found[1])}```", markdown)


def _help(command: str) -> str:
    os.environ["COLUMNS"] = "100"
    with contextlib.redirect_stdout(io.StringIO()) as output, contextlib.suppress(SystemExit):
        _parser().parse_args([command, "--help"])
    return output.getvalue()

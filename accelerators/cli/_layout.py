"""Aligned text for a terminal."""

from __future__ import annotations

import shutil
import textwrap
from collections.abc import Sequence


def table(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip() for row in rows]


def hanging(label: str, text: str) -> str:
    """`text` wrapped to the right of `label`. Paths and commands are never split."""
    width = max(min(shutil.get_terminal_size((120, 24)).columns, 120), len(label) + 30)
    indents = {"initial_indent": label, "subsequent_indent": " " * len(label)}
    return textwrap.fill(text, width, break_long_words=False, break_on_hyphens=False, **indents) or label.rstrip()  # type: ignore[arg-type]

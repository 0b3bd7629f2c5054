"""Numbers in variables and system files."""

from __future__ import annotations

_MOST_DIGITS = 20  # Enough for 64 bits.


def whole_number(text: str) -> int | None:
    """Stricter than int(), which takes signs, spaces, underscores and the digits of other scripts."""
    return int(text) if text.isascii() and text.isdigit() and len(text) <= _MOST_DIGITS else None

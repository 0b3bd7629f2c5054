"""Slurm's compressed lists of nodes and task counts. Both parsers raise ValueError with the reason."""

from __future__ import annotations

import itertools
import math
import re

from accelerators._utils.parsing import whole_number

# More than any cluster has, and few enough to expand.
_MOST_NODES = 2**17
_LONGEST_NAME = 255


def node_names(text: str) -> list[str]:
    """Expand a list such as `n[01-03,07],rack[1-2]-ib`."""
    entry = r"(?:[^\s,\[\]]|\[[^\[\]]*\])+"
    if re.search(r"[\[\]]", re.sub(r"\[[^\[\]]*\]", "", text)):
        raise ValueError("its brackets do not pair up")
    names: list[str] = []
    for pattern in re.findall(entry, text):
        # Literal text and the insides of brackets alternate.
        pieces = re.split(r"[\[\]]", pattern)
        literals, brackets = pieces[::2], [_ranges(inside) for inside in pieces[1::2]]
        _limit(len(names) + math.prod(sum(len(numbers) for numbers, _ in bracket) for bracket in brackets))
        if sum(map(len, literals)) + len(brackets) > _LONGEST_NAME:
            raise ValueError("a name is too long")
        choices = [[f"{n:0{width}}" for numbers, width in bracket for n in numbers] for bracket in brackets]
        for chosen in itertools.product(*choices):
            names.append("".join(literal + digits for literal, digits in zip(literals, (*chosen, ""), strict=True)))
    if not names:
        raise ValueError("it names no node")
    return names


def task_counts(text: str) -> list[int]:
    """Expand a list such as `4(x2),3` to one count for each node."""
    counts: list[int] = []
    for entry in text.split(","):
        match = re.fullmatch(r"([0-9]{1,9})(?:\(x([1-9][0-9]{0,17})\))?", entry.strip())
        if match is None:
            raise ValueError(f"{entry[:40]!r} is neither a count such as 4 nor a repeat such as 4(x2)")
        repeats = int(match[2] or 1)
        _limit(len(counts) + repeats)
        counts += [int(match[1])] * repeats
    return counts


def _ranges(inside: str) -> list[tuple[range, int]]:
    """Each range of one bracket, with the width to which its numbers are padded."""
    ranges = []
    for entry in inside.split(","):
        first, dash, last = entry.strip().partition("-")
        low, high = whole_number(first), whole_number(last if dash else first)
        if low is None or high is None or low > high:
            raise ValueError(f"{entry[:40]!r} is neither a number nor a rising range")
        _limit(high - low)
        ranges.append((range(low, high + 1), len(first)))
    return ranges


def _limit(nodes: int) -> None:
    if nodes > _MOST_NODES:
        raise ValueError(f"it stands for more than {_MOST_NODES} nodes")

"""Warnings about cores and groups that AWS's wiring may not connect.

AWS publishes lists of layouts that work, but no rule, and the lists disagree. So nothing here is refused.
"""

from __future__ import annotations

import warnings
from collections.abc import Sequence

from accelerators import Ranks
from accelerators_neuron._cores import VISIBLE, Cores
from accelerators_neuron._hardware import Chip

_TORUS_CHIPS = 16
# On a whole Trn2 instance, runs of this many chips are not wired to their counterparts in the next run. See
# `get_logic_chosen` in neuronx_distributed/parallel_layers/parallel_state.py.
_UNCONNECTED_RUNS = (2, 8)


def warn_about_job(chip: Chip, cores: Cores, ranks: Ranks) -> None:
    if not chip.is_listed_size(ranks.world_size):
        _warn(f"AWS lists world sizes of {_listed_sizes(chip)}, but this job has {ranks.world_size} ranks")
    count = ranks.local_world_size or 1
    taken = cores.ids[:count]
    # A rank that is shown one core, as under Ray, cannot tell which ones the others have.
    if len(taken) == count > 1 and (taken[0] % count or taken != list(range(taken[0], taken[0] + count))):
        _warn(
            f"AWS wants {count} ranks on consecutive cores that start at a multiple of {count}, but {VISIBLE} gives "
            f"them {','.join(map(str, taken))}",
            f"choose such cores, for example 0-{count - 1}",
        )


def warn_about_groups(chip: Chip, cores: Cores, groups: Sequence[Sequence[int]], ranks: Ranks) -> None:
    """Only groups of consecutive ranks are judged. AWS's own libraries use the strided groups that lie across them."""
    runs = {len(members) for members in groups if max(members) - min(members) + 1 == len(members)}
    fills_torus = chip.name == "Trainium2" and ranks.local_world_size == _TORUS_CHIPS * cores.per_chip
    for size in sorted(runs - {ranks.world_size}):
        if not chip.is_listed_size(size):
            _warn(f"AWS lists groups of {_listed_sizes(chip)}, but these have {size} ranks")
        elif fills_torus and size / cores.per_chip in _UNCONNECTED_RUNS:
            _warn(
                f"On a whole Trn2 instance, AWS does not support groups of {size} consecutive ranks",
                f"use groups of {cores.per_chip} or {4 * cores.per_chip}",
            )


def _listed_sizes(chip: Chip) -> str:
    return f"{', '.join(map(str, chip.world_sizes))} and multiples of {chip.world_sizes[-1]} for {chip.name}"


def _warn(finding: str, remedy: str = "use one of those") -> None:
    warnings.warn(f"{finding}. If collectives fail, hang or are slow, {remedy}.", stacklevel=1)

"""The topology that a job's processes form. The runtime hangs if the chips are not wired for it."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Mapping

from accelerators import PlacementError, Ranks
from accelerators_tpu._hardware import Generation, Shape

# As Kubernetes sets them. Ray narrows the first pair to a worker's own chips.
_BOUNDS = (("TPU_HOST_BOUNDS", "TPU_CHIPS_PER_HOST_BOUNDS"), ("HOST_BOUNDS", "CHIPS_PER_HOST_BOUNDS"))


def parse_shape(text: str) -> Shape | None:
    """`2,2,1`, `2x2` or `2,2,1,2`, with at least three axes; None for anything else."""
    words = re.split("[,xX]", text)
    if len(words) > 4 or not all(re.fullmatch("[1-9][0-9]{0,4}", word.strip()) for word in words):
        return None
    return (*(int(word.strip()) for word in words), *[1] * (3 - len(words)))


def format_shape(shape: Shape) -> str:
    return ",".join(map(str, shape))


def shape_of_size(text: str, size: int) -> Shape | None:
    shape = parse_shape(text)
    return shape if shape and math.prod(shape) == size else None


def shape_on_one_host(generation: Generation, ranks: int, chips: int) -> Shape:
    counts = [count for count in generation.shapes if count <= chips]
    if ranks not in counts:
        choices = " or ".join(filter(None, (", ".join(map(str, counts[:-1])), str(counts[-1]))))
        raise PlacementError(
            f"{ranks} processes cannot form a topology on the {chips} TPU {generation.name} devices that are visible "
            f"on this host. Start {choices}."
        )
    return generation.shapes[ranks]


def shape_of_slice(env: Mapping[str, str], generation: Generation, ranks: Ranks, chips_per_host: int) -> Shape | None:
    """The topology of a job on several hosts, which must fill its slice; None if no variable describes the slice."""
    cores = (generation.entries_per_chip,) if generation.entries_per_chip > 1 else ()
    slices = {source: (*shape, *cores) for source, shape in _described_slices(env)}
    for shape in slices.values():
        if math.prod(shape) == ranks.world_size:
            return shape
    for source, shape in slices.items():
        if (size := math.prod(shape)) > chips_per_host:
            raise PlacementError(
                f"A job on several hosts must fill its TPU slice, which by {source} has {size} devices, but this one "
                f"has {ranks.world_size} ranks. Start {chips_per_host} on each of {size // chips_per_host} hosts, "
                "or keep the job on one host."
            )
    return None


def unknown_slice(variable: str, ranks: Ranks) -> PlacementError:
    return PlacementError(
        f"The {ranks.world_size} ranks are on several hosts, but no variable describes a TPU slice of that size. "
        f"Check that the hosts form one slice, and set {variable} to its shape on each, such as 2,2,2 for a v4-16."
    )


def _described_slices(env: Mapping[str, str]) -> Iterator[tuple[str, Shape]]:
    for names in _BOUNDS:
        hosts, chips = (parse_shape(env.get(name, "")) for name in names)
        if hosts and chips:
            yield " and ".join(names), tuple(hosts[axis] * chips[axis] for axis in range(3))
    if shape := parse_shape(env.get("TPU_TOPOLOGY", "")):
        yield "TPU_TOPOLOGY", shape[:3]

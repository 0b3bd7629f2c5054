"""The chips that the user or a scheduler made visible."""

from __future__ import annotations

import re
from collections.abc import Sequence

from accelerators import Host, Status
from accelerators.plugin_utils import unusable
from accelerators_tpu._hardware import Chip

CHIPS, DEVICES = "TPU_VISIBLE_CHIPS", "TPU_VISIBLE_DEVICES"


def visible_chips(host: Host, chips: Sequence[Chip], variables: Sequence[str]) -> dict[int, Chip]:
    """The chips by index, as listed by the first of `variables` that has a value; all of them if none has."""
    masks = {name: host.env[name].strip() for name in variables if name in host.env}
    name = next((name for name in masks if masks[name]), None)
    if masks and name is None:
        names = " and ".join(masks)
        raise unusable(Status.hidden, f"An empty {names} hides every chip", f"Unset {names}.")
    indices = _parse(name, masks[name], len(chips)) if name else range(len(chips))
    if denied := [chips[index].node for index in indices if not host.accessible(chips[index].node)]:
        reason = f"This user may not open {', '.join(denied)}"
        raise unusable(Status.no_driver, reason, "Give this user read and write access to the TPU's device nodes.")
    return {index: chips[index] for index in indices}


def _parse(name: str, text: str, count: int) -> list[int]:
    words = [word.strip() for word in text.removesuffix(",").split(",")]
    if not all(re.fullmatch("[0-9]{1,9}", word) for word in words):
        fault = "is not a list of numbers"
    elif max(indices := list(map(int, words))) >= count:
        fault = f"names chip {max(indices)}, which this host lacks"
    elif len(set(indices)) < len(indices):
        fault = "names a chip twice"
    else:
        return indices
    everything = ",".join(map(str, range(count)))
    raise unusable(Status.broken, f"{name}={text!r:.80} {fault}", f"Set it to some of {everything}, or unset it.")

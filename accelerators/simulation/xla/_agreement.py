"""Checking that all ranks run the same graph around a collective, as the vendors' runtimes require.

What leads to a collective is compared operator by operator, with shapes and slices. What follows a step's last
collective is compared by its operators alone. The values of constants are ignored, since torch_xla writes 0 and 1
into a graph and passes other numbers as data.
"""

from __future__ import annotations

import gc
import os
import re
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

from accelerators.simulation.xla._communicator import Communicator
from accelerators.simulation.xla._graphs import executions, pending_graph

_LEAF = re.compile(r"(prim::Constant|xla::device_data)\(\).*")
_NOTES = re.compile(r", (xla_shape=\S+|location=\S+|scope=\S+|dynamic_dims: \([^)]*\))|\{[\d,]*\}")
_SLICE = re.compile(r"\bslice=\{[^}]*\}")  # Not paddings, which torch_xla's own all_gather places by rank.
_PLUMBING = ("constant", "broadcast_in_dim", "reshape", "convert")


class Agreement:
    def __init__(self, bindings: Any, communicator: Callable[[], Communicator]) -> None:
        self._bindings, self._communicator = bindings, communicator
        self._collectives = 0
        self._step: list[int] = []
        self._executions = 0
        self._operators: Counter[str] = Counter()
        self._positions: dict[bytes, str] = {}
        self._endings: dict[tuple[object, ...], str] = {}

    def before_collective(self, inputs: Sequence[Any]) -> str:
        """The text of the graph that computes these tensors."""
        if not self._is_wanted():
            return ""
        graph = _NOTES.sub("", _LEAF.sub("data", self._bindings._get_xla_tensors_text(inputs)))
        # That text leaves out where a slice lies. Finding it takes a lowering, so it is kept.
        if (key := self._bindings._get_graph_hash(inputs)) not in self._positions:
            self._positions[key] = " ".join(_SLICE.findall(self._bindings._get_xla_tensors_hlo(inputs)))
        graph += self._positions[key]
        self._collectives += 1
        self._step.append(hash(graph))
        return graph

    def after_collective(self) -> None:
        self._executions = executions(self._bindings)

    def at_sync(self) -> None:
        step, self._step = self._step, []
        before, self._operators = self._operators, self._count_operators()
        if not step or executions(self._bindings) != self._executions:
            return  # The graph has no collective, or a read on the host has run it already.
        # Listing a graph is slow, so a step that looks like an earlier one is taken to end as that one did.
        if (key := (*step, *sorted((self._operators - before).items()))) not in self._endings:
            gc.collect()  # The graph computes every live tensor, and ranks free their garbage at different times.
            try:
                names = re.findall(r"stablehlo\.(\w+)", pending_graph(self._bindings) or "")
            except RuntimeError as error:
                # After a write through `.data`, a tensor's outdated value lives on, with its buffer given away.
                if "IsDeleted" in str(error):
                    return
                raise
            self._endings[key] = repr(sorted(Counter(name for name in names if name not in _PLUMBING).items()))
        communicator, ending = self._communicator(), self._endings[key]
        if communicator.first_to_offer(f"ending/{self._collectives}", ending) != ending:
            raise communicator.different_graphs("after this step's last collective", ending)

    def _count_operators(self) -> Counter[str]:
        names = [name for name in self._bindings._xla_counter_names() if name.startswith("xla::")]
        return Counter({name: self._bindings._xla_counter_value(name) or 0 for name in names})

    def _is_wanted(self) -> bool:
        several = self._communicator().client.process_count > 1
        return several and os.environ.get("ACCELERATORS_COMPARE_GRAPHS", "").strip() != "0"

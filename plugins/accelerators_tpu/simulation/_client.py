"""libtpu's PJRT client under the real torch_xla."""

from __future__ import annotations

from collections.abc import Mapping
from types import ModuleType

from accelerators.simulation.xla import Client, simulate
from accelerators_tpu.simulation._machines import CHIPS, MEMORY
from accelerators_tpu.simulation._slice import join_slice


def setup() -> None:
    simulate("TPU", _start, patches={"torch_xla._internal.tpu": _show_chips})


def _show_chips(module: ModuleType) -> None:
    vars(module)["num_available_chips"] = lambda: CHIPS


def _start(env: Mapping[str, str]) -> Client:
    member = join_slice(env)
    return Client(
        kind="TPU v4",
        memory=MEMORY,
        devices=member.chips,
        process_index=member.task,
        process_count=member.processes,
        address=member.addresses[0] if member.addresses else None,
        # Ordinals have no predictable relation to tasks (`global_ordinal` in torch_xla/runtime.py). Here all differ.
        ordinals=[(task + 1) % member.processes for task in range(member.processes)],
    )

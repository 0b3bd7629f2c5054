"""The real torch_xla on its CPU runtime, made to look like a vendor's runtime. Importing this imports no torch."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from types import ModuleType

from accelerators.simulation.xla._client import Client
from accelerators.simulation.xla._graphs import record_graphs
from accelerators.simulation.xla._imports import after_import

__all__ = ["Client", "record_graphs", "simulate"]


def simulate(
    pjrt_device: str,
    start: Callable[[Mapping[str, str]], Client],
    *,
    patches: Mapping[str, Callable[[ModuleType], None]] | None = None,
) -> None:
    """Give torch_xla a runtime for that `PJRT_DEVICE`. Call it once, from a preset's `setup`.

    `start` stands in for the vendor's runtime starting: it gets the variables as they were at the first use of a
    device, claims its hardware, and raises where the vendor would.
    Each of `patches` is called with the module of that name as soon as it has been imported.
    """

    def replace_runtime(bindings: ModuleType) -> None:
        from accelerators.simulation.xla._runtime import Runtime

        Runtime(bindings, pjrt_device, start).install()

    after_import("torch_xla._internal.tpu", _hide_real_machine)
    after_import("_XLAC", replace_runtime)
    for name, patch in (patches or {}).items():
        after_import(name, patch)


def _hide_real_machine(module: ModuleType) -> None:
    """Whatever the device, this module of torch_xla scans the real PCI bus and asks a cloud's metadata server."""

    def refuse(key: str) -> str:
        raise ConnectionError(f"The simulated machine has no metadata server to ask for {key!r}")

    vars(module).update(num_available_chips=lambda: 0, _get_metadata=refuse)

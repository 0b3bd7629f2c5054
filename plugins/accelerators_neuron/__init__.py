"""AWS Trainium and Inferentia2, on either of the two stacks that are published as torch-neuronx."""

from __future__ import annotations

from typing import TYPE_CHECKING

from accelerators import Device, Host, hookimpl
from accelerators_neuron._software import installed_stack

if TYPE_CHECKING:
    from accelerators import Preset

__all__: list[str] = []


@hookimpl
def accelerators_devices(host: Host) -> list[Device]:
    if installed_stack(host) == "xla":
        from accelerators_neuron._xla import XLANeuron

        return [XLANeuron(host)]
    from accelerators_neuron._native import NativeNeuron

    return [NativeNeuron(host)]


@hookimpl
def accelerators_disowned_variables(host: Host) -> list[str]:
    """Under torchrun, `import torch_xla` writes variables that would make the job look like torch_xla's own spawn."""
    if "TORCHELASTIC_RUN_ID" not in host.env or "NEURON_PJRT_PROCESS_INDEX" not in host.env:
        return []
    return [
        "NEURON_PJRT_PROCESS_INDEX",
        "NEURON_PJRT_WORLD_SIZE",
        "PJRT_LOCAL_PROCESS_COUNT",
        "PJRT_LOCAL_PROCESS_RANK",
    ]


@hookimpl
def accelerators_presets() -> list[Preset]:
    from accelerators_neuron.simulation import PRESETS

    return PRESETS

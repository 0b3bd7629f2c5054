"""The instances, with their files laid out as aws-neuron-driver does it (neuron_cdev.c, neuron_sysfs_metrics.c)."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

CHIPS = 16


class Machine(NamedTuple):
    device_name: str
    instance_type: str
    arch_type: str
    pci_id: str
    physical_cores: int
    chip_memory: int
    default_core_size: int
    packages: Mapping[str, str]

    def logical_cores(self, env: Mapping[str, str]) -> int:
        return CHIPS * self.physical_cores // int(env.get("NEURON_LOGICAL_NC_CONFIG") or self.default_core_size)

    @property
    def core_memory(self) -> int:
        """Unfused cores share their pair's memory, so this does not depend on the size of a logical core."""
        return self.chip_memory * self.default_core_size // self.physical_cores

    def snapshot(self) -> dict[str, Any]:
        files, links = {"/sys/module/neuron/version": "2.24.7.0\n"}, {}
        for index in range(CHIPS):
            folder = f"/sys/devices/virtual/neuron_device/neuron{index}"
            address = f"/sys/bus/pci/devices/0000:{16 + index:02x}:1e.0"
            links[f"/sys/class/neuron_device/neuron{index}"] = folder
            files |= {
                f"/dev/neuron{index}": "",
                f"{address}/vendor": "0x1d0f\n",
                f"{address}/device": f"{self.pci_id}\n",
            }
            for name in ("device_name", "instance_type", "arch_type"):
                files[f"{folder}/info/architecture/{name}"] = f"{getattr(self, name)}\n"
            for core in range(self.physical_cores):
                files[f"{folder}/neuron_core{core}/stats/memory_usage/device_mem/tensors/total"] = "0\n"
        return {"version": 1, "packages": dict(self.packages), "files": files, "links": links}


TRN1 = Machine(
    device_name="Trainium1",
    instance_type="Trn1",
    arch_type="NDv2",
    pci_id="0x7164",
    physical_cores=2,
    chip_memory=32 * 2**30,
    default_core_size=1,
    packages={
        "torch": "2.9.0",
        "torch-xla": "2.9.0",
        "torch-neuronx": "2.9.0.2.15.32035",
        "libneuronxla": "2.2.14584.0",
    },
)
TRN2 = Machine(
    device_name="Trainium2",
    instance_type="Trn2",
    arch_type="NDv3",
    pci_id="0x7364",
    physical_cores=8,
    chip_memory=96 * 2**30,
    default_core_size=2,
    packages={"torch": "2.14.0+cpu", "torch-neuronx": "2.14.3.0.4527"},
)

"""Single-host slices, with the variables that a Kubernetes pod gets (kubernetes-sigs/dra-driver-google-tpu)."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

CHIPS = 4
MEMORY = 32 * 2**30  # On both generations.


class Machine(NamedTuple):
    accelerator_type: str
    topology: str
    pci_id: str
    vfio: bool
    packages: Mapping[str, str]

    def snapshot(self) -> dict[str, Any]:
        files = {"/dev/vfio/vfio": ""} if self.vfio else {}
        links: dict[str, str] = {}
        for index in range(CHIPS):
            address = f"0000:00:{4 + index:02x}.0"
            entry = f"/sys/bus/pci/devices/{address}"
            files |= {f"{entry}/vendor": "0x1ae0\n", f"{entry}/device": f"{self.pci_id}\n"}
            if self.vfio:
                group = f"/sys/kernel/iommu_groups/{index}"
                links |= {f"{entry}/iommu_group": group, f"{group}/devices/{address}": entry}
                files[f"/dev/vfio/{index}"] = ""
            else:
                links[f"/sys/class/accel/accel{index}/device"] = entry
                files[f"/dev/accel{index}"] = ""
        env = {
            "TPU_SKIP_MDS_QUERY": "true",
            "TPU_ACCELERATOR_TYPE": self.accelerator_type,
            "TPU_TOPOLOGY": self.topology,
            "TPU_HOST_BOUNDS": "1,1,1",
            "TPU_CHIPS_PER_HOST_BOUNDS": "2,2,1",
            "TPU_WORKER_ID": "0",
            "TPU_WORKER_HOSTNAMES": "localhost",
        }
        return {"version": 1, "env": env, "packages": dict(self.packages), "files": files, "links": links}


V4 = Machine("v4-8", "2x2x1", "0x005e", False, {"torch": "2.9.0", "torch-xla": "2.9.0", "libtpu": "0.0.21"})
V6E = Machine("v6e-4", "2x2", "0x006f", True, {"torch": "2.13.0+cpu", "torch-tpu": "0.2.0", "libtpu": "0.0.50"})

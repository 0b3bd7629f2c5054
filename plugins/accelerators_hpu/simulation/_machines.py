"""The servers, with their files laid out as the habanalabs driver does it (common/sysfs.c, habanalabs_drv.c)."""

from __future__ import annotations

from typing import Any, NamedTuple

from accelerators import Host

# By the number of the card's node. The two are unrelated on real servers too.
MODULE_IDS = (5, 4, 7, 6, 2, 3, 0, 1)


class Machine(NamedTuple):
    chip: str
    pci_id: str
    memory: int
    release: str
    torch: str
    lazy_mode: str
    """The release's default for PT_HPU_LAZY_MODE."""

    @property
    def recent(self) -> bool:
        """Whether it has what came between releases 1.20 and 1.24."""
        return not self.release.startswith("1.20.")

    def snapshot(self) -> dict[str, Any]:
        files: dict[str, str] = {}
        links = {}
        for index, module in enumerate(MODULE_IDS):
            address = f"0000:{0x19 + 0x1A * index:02x}:00.0"
            folder = f"/sys/bus/pci/devices/{address}"
            attributes = {
                "vendor": "0x1da3",
                "device": self.pci_id,
                "class": "0x120000",
                "device_type": self.chip,
                "module_id": module,
                "pci_addr": address,
                "status": "Operational",
            }
            files |= {f"{folder}/{name}": f"{value}\n" for name, value in attributes.items()}
            for node in (f"accel{index}", f"accel_controlD{index}"):
                files[f"/dev/accel/{node}"] = ""
                links[f"/sys/class/accel/{node}/device"] = folder
        packages = {"habana-torch-plugin": self.release, "torch": self.torch}
        return {"version": 1, "packages": packages, "files": files, "links": links}


GAUDI2 = Machine("GAUDI2", "0x1020", 96 * 2**30, "1.20.0.543", "2.6.0+hpu_1.20.0-543.git4952fce", lazy_mode="1")
GAUDI3 = Machine("GAUDI3", "0x1060", 128 * 2**30, "1.24.0.1007", "2.10.0+hpu_1.24.0-1007", lazy_mode="0")


def simulated_machine() -> Machine:
    return GAUDI2 if Host.current().package_version("habana-torch-plugin") == GAUDI2.release else GAUDI3

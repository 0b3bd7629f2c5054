"""Snapshots of Gaudi machines, and jobs on the simulated ones."""

from accelerators import Host, Ranks, list_devices
from support.scripts import run_script_ranks

LAZY = {"habana-torch-plugin": "1.20.0.543", "torch": "2.6.0+hpu_1.20.0-543.git4952fce"}
EAGER = {"habana-torch-plugin": "1.23.0.695", "torch": "2.9.0+hpu_1.23.0-695.git8598e6d"}
PRESETS = ("gaudi2-lazy", "gaudi3-eager")
BF16_LIST, FP32_LIST = "PT_HPU_AUTOCAST_LOWER_PRECISION_OPS_LIST", "PT_HPU_AUTOCAST_FP32_OPS_LIST"

_PCI_IDS = {"GOYA": "0x0001", "GAUDI": "0x1000", "GAUDI2": "0x1020", "GAUDI3": "0x1060"}


def address(index):
    return f"0000:{48 + index:02x}:00.0"


def attribute(index, name):
    return f"/sys/bus/pci/devices/{address(index)}/{name}"


def machine(chip="GAUDI2", modules=range(8), *, packages=EAGER, granted=None, driver=True, files=None, **more):
    """A host whose card N is `modules[N]`. Upper-case arguments are its variables, the others keys of the snapshot."""
    found, links = {}, {}
    for index, module in enumerate(modules):
        values = {"vendor": "0x1da3", "device": _PCI_IDS.get(chip, "0x10ff")}
        if driver:
            values |= {"device_type": chip, "module_id": module, "status": "Operational", "pci_addr": address(index)}
            for node in (f"accel{index}", f"accel_controlD{index}"):
                links[f"/sys/class/accel/{node}/device"] = f"/sys/bus/pci/devices/{address(index)}"
                found |= {f"/dev/accel/{node}": ""} if granted is None or index in granted else {}
        found |= {attribute(index, name): f"{value}\n" for name, value in values.items() if value is not None}
    env = {name: str(more.pop(name)) for name in list(more) if name.isupper()}
    snapshot = {"version": 1, "packages": packages, "files": found | (files or {}), "links": links, "env": env}
    return Host.from_snapshot(snapshot | more)


def hpu(*args, **options):
    return next(device for device in list_devices(host=machine(*args, **options)) if device.name == "hpu")


def local(rank, size, launcher="slurm"):
    return Ranks(rank, size, rank, size, launcher=launcher)


def simulate(preset, script, *envs, **options):
    """Run a script once for each set of variables, as the ranks of one job, and return the JSON that each printed."""
    return [rank.json() for rank in run_script_ranks(script, envs, preset=preset, **options)]

"""Snapshots of TPU machines."""

from accelerators import Host, Ranks, list_devices

XLA = {"torch": "2.9.0+cpu", "torch-xla": "2.9.0", "libtpu": "0.0.21"}
NATIVE = {"torch": "2.13.0+cpu", "torch-tpu": "0.2.0", "libtpu": "0.0.50"}
PCI = "/sys/bus/pci/devices"

_IDS = {"v2": "0x0027", "v3": "0x0027", "v4": "0x005e", "v5p": "0x0062", "v5e": "0x0063", "v6e": "0x006f"}
_IDS |= {"7x": "0x0076", "v8t": "0x007c", "v8i": "0x0083"}


def snapshot(generation="v4", chips=4, *, packages=XLA, granted=None, **more):
    """Upper-case arguments are the machine's variables, and the others are keys of the snapshot."""
    files = {f"{PCI}/0000:00:03.0/vendor": "0x1ae0\n", f"{PCI}/0000:00:03.0/device": "0x0042\n"}  # The network card.
    links = {}
    for index in range(chips):
        entry = f"{PCI}/0000:00:{4 + index:02x}.0"
        subsystem = "0x004f\n" if generation == "v3" else "0x004e\n"
        files |= {f"{entry}/vendor": "0x1ae0\n", f"{entry}/device": f"{_IDS[generation]}\n"}
        files[f"{entry}/subsystem_device"] = subsystem
        if generation in ("v2", "v3", "v4"):
            links[f"/sys/class/accel/accel{index}/device"], node = entry, f"/dev/accel{index}"
        else:
            links[f"{entry}/iommu_group"], node = f"/sys/kernel/iommu_groups/{index}", f"/dev/vfio/{index}"
            files |= {f"/sys/kernel/iommu_groups/{index}/type": "DMA\n", "/dev/vfio/vfio": ""}
        if granted is None or index in granted:
            files[node] = ""
    env = {name: str(more.pop(name)) for name in list(more) if name.isupper()}
    return {"version": 1, "packages": packages, "files": files, "links": links, "env": env, **more}


def tpu_on(machine):
    return next(device for device in list_devices(host=Host.from_snapshot(machine)) if device.name == "tpu")


def tpu(*args, **options):
    return tpu_on(snapshot(*args, **options))


def job(rank, size, per_host=None):
    per_host = per_host or size
    return Ranks(rank, size, rank % per_host, per_host, rank // per_host, "127.0.0.1", 29500, "slurm")

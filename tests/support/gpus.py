"""Snapshots of machines with GPUs, written from the drivers' documentation. None was captured on hardware."""

import warnings

from accelerators import Host, Ranks, get_device, list_devices

CUDA = {"packages": {"torch": "2.9.0+cu128"}, "torch_build": {"cuda": "12.8"}}
ROCM = {"packages": {"torch": "2.9.0+rocm6.4"}, "torch_build": {"hip": "6.4.43484"}}
XPU = {"packages": {"torch": "2.9.0+xpu"}, "torch_build": {"xpu": "20250201"}}


def machine(*parts, **env):
    """A host with a CPU build of torch, plus these parts of a snapshot and these variables."""
    snapshot = {"version": 1, "packages": {"torch": "2.9.0+cpu"}, "env": {name: str(env[name]) for name in env}}
    for part in parts:
        snapshot |= part | {"files": snapshot.get("files", {}) | part.get("files", {})}
    return Host.from_snapshot(snapshot)


def files(*empty, text=None):
    return {"files": dict.fromkeys(empty, "") | (text or {})}


def denied(*paths):
    return {"denied": list(paths)}


def pci(address, vendor, device, kind="0x030000"):
    attributes = {"vendor": vendor, "device": device, "class": kind}
    return files(text={f"/sys/bus/pci/devices/{address}/{name}": f"{value}\n" for name, value in attributes.items()})


def nvidia_uuid(index):
    return f"GPU-a{index}c0ffee-0000-4000-8000-00000000000{index}"


def nvidia(count, *, granted=None, models=None):
    minors = range(count) if granted is None else granted
    found = files(*(f"/dev/nvidia{name}" for name in (*minors, "ctl", "-uvm") if minors))["files"]
    for index in range(count):
        address = f"0000:{index + 1:02x}:00.0"
        found |= pci(address, "0x10de", "0x20b0", "0x030200")["files"]
        found[f"/proc/driver/nvidia/gpus/{address}/information"] = (
            f"Model: \t\t {models[index] if models else 'NVIDIA A100'}\nGPU UUID: \t {nvidia_uuid(index)}\n"
            f"Bus Location: \t {address}\nDevice Minor: \t {index}\nGPU Excluded:\t No\n"
        )
    return {"files": found}


def amd(count, *, granted=None, target=90402, device="0x74a1", kind="0x120000"):
    """MI300X by default. GPU n has the UUID GPU-ab0n000000000000."""
    nodes = "/sys/class/kfd/kfd/topology/nodes"
    found = {"/dev/kfd": "", f"{nodes}/0/properties": "cpu_cores_count 8\nsimd_count 0\ngfx_target_version 0\n"}
    for index in range(count):
        found |= pci(f"0000:{index + 32:02x}:00.0", "0x1002", device, kind)["files"]
        found[f"{nodes}/{index + 1}/properties"] = (
            f"simd_count 64\ngfx_target_version {target}\ndrm_render_minor {128 + index}\n"
            f"unique_id {(0xAB00 + index) << 48}\n"
        )
        if granted is None or index in granted:
            found[f"/dev/dri/renderD{128 + index}"] = ""
    return {"files": found}


IRIS_XE, ARC_A770, ARC_B580, MAX_1550 = "0x9a49", "0x56a0", "0xe20b", "0x0bd5"


def intel(*devices, granted=None):
    found = {}
    for index, device in enumerate(devices):
        address = "0000:00:02.0" if device == IRIS_XE else f"0000:{index + 64:02x}:00.0"
        found |= pci(address, "0x8086", device)["files"]
        found[f"/sys/bus/pci/devices/{address}/drm/renderD{140 + index}/dev"] = f"226:{140 + index}\n"
        if granted is None or index in granted:
            found[f"/dev/dri/renderD{140 + index}"] = ""
    return {"files": found}


def device_on(host, name):
    return next(device for device in list_devices(host=host) if device.name == name)


def choice(host):
    """The name of the automatic choice, and the warnings that came with it."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        return get_device(host=host).name, [str(warning.message) for warning in caught]


def local_rank(rank, size):
    return Ranks(rank, size, rank, size)


def visible(host, name="cuda"):
    """The physical GPU of each rank when there is one rank for each; the status where the device is unusable."""
    device = device_on(host, name)
    probe = device.probe()
    if not device.is_available():
        return str(probe.status)
    placements = [device.place(local_rank(rank, probe.count)) for rank in range(probe.count)]
    assert [each.device for each in placements] == [f"{name}:{rank}" for rank in range(probe.count)]
    return [each.physical for each in placements]

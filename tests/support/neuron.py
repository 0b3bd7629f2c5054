"""Snapshots of Neuron machines, and jobs on them."""

import textwrap

from accelerators import Host, Ranks, list_devices
from support.processes import wait_all
from support.scripts import start_script_ranks

XLA = {"torch": "2.9.0+cpu", "torch-xla": "2.9.0", "torch-neuronx": "2.9.0.2.15.32035", "libneuronxla": "2.2.14584.0"}
NATIVE = {"torch": "2.14.0+cpu", "torch-neuronx": "2.14.3.0.4527"}
VISIBLE, ROOT = "NEURON_RT_VISIBLE_CORES", "NEURON_RT_ROOT_COMM_ID"

_CHIPS = {
    "Inferentia": ("0x7064", 4),
    "Trainium1": ("0x7164", 2),
    "Inferentia2": ("0x7264", 2),
    "Trainium2": ("0x7364", 8),
    "Trainium3": ("0x7565", 8),
    "Trainium9": ("0x7964", 8),
}


def machine(chip="Trainium1", chips=16, *, packages=XLA, granted=None, sysfs=True, files=None, **more):
    """A host. Upper-case arguments are its variables, and the others are keys of the snapshot."""
    pci_id, cores = _CHIPS[chip]
    files = dict(files or {}) | {f"/dev/neuron{index}": "" for index in (range(chips) if granted is None else granted)}
    for index in range(chips):
        address = f"/sys/bus/pci/devices/0000:{index + 16:02x}:1e.0"
        files |= {f"{address}/vendor": "0x1d0f\n", f"{address}/device": f"{pci_id}\n"}
        if sysfs:
            folder = f"/sys/devices/virtual/neuron_device/neuron{index}"
            files[f"{folder}/info/architecture/device_name"] = f"{chip}\n"
            files |= {f"{folder}/neuron_core{core}/info/architecture/arch_type": "NC\n" for core in range(cores)}
    env = {name: str(more.pop(name)) for name in list(more) if name.isupper()}
    return Host.from_snapshot({"version": 1, "packages": packages, "files": files, "env": env, **more})


def neuron(*args, **options):
    return next(device for device in list_devices(host=machine(*args, **options)) if device.name == "neuron")


def job(rank, size, per_node=None, address="10.0.0.1"):
    per_node = per_node or size
    return Ranks(rank, size, rank % per_node, per_node, rank // per_node, address, 29500, "slurm")


def torchrun_env(ranks):
    return ranks.to_env() | {"TORCHELASTIC_RUN_ID": "none"}


# Scripts start with this. `attempt` gives an expression's value, or the error that it raised.
PRELUDE = """
import json, os, sys

def attempt(function, *args, **kwargs):
    try:
        return function(*args, **kwargs)
    except Exception as error:
        return f"{type(error).__name__}: {error}"

def report(**facts):
    print(json.dumps(facts, default=str), flush=True)
"""


def start_simulated(preset, script, *envs, **options):
    """Start a script once for each set of variables, as the ranks of one job."""
    return start_script_ranks(PRELUDE + textwrap.dedent(script), envs, preset=preset, **options)


def run_simulated(preset, script, *envs, **options):
    """What each rank of such a job reported."""
    return [finished.json() for finished in wait_all(start_simulated(preset, script, *envs, **options))]

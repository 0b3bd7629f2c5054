"""The Neuron runtime under both stacks, as far as it hands out cores. The rules are those of the Runtime guide."""

from __future__ import annotations

from collections.abc import Mapping

from accelerators.simulation import claim
from accelerators_neuron.simulation._machines import Machine


def visible_count(machine: Machine, env: Mapping[str, str]) -> int:
    return len(_listed(machine, env)) or int(env.get("NEURON_RT_NUM_CORES") or 0) or machine.logical_cores(env)


def take_cores(machine: Machine, env: Mapping[str, str]) -> int:
    """`nrt_init`: the listed cores, or else any NEURON_RT_NUM_CORES free ones, or else all. Each has one owner."""
    wanted, taken = visible_count(machine, env), 0
    takes_any = wanted < machine.logical_cores(env) and not _listed(machine, env)
    for core in _listed(machine, env) or range(machine.logical_cores(env)):
        if claim(f"NeuronCore {core}"):
            taken += 1
        elif not takes_any:
            break
        if taken == wanted:
            return taken
    raise RuntimeError(f"nrt_init failed: NeuronCore(s) not available - Requested:{wanted} Available:{taken}")


def _listed(machine: Machine, env: Mapping[str, str]) -> range:
    """One process's cores must rise without a gap."""
    text = env.get("NEURON_RT_VISIBLE_CORES", "")
    cores = range(0)
    for part in text.split(",") if text else ():
        first, _, last = part.partition("-")
        span = range(int(first), int(last or first) + 1)
        if not span or span.stop > machine.logical_cores(env) or (cores and span.start != cores.stop):
            raise RuntimeError(f"nrt_init failed: NEURON_RT_VISIBLE_CORES={text} is no consecutive range of cores")
        cores = range(cores.start if cores else span.start, span.stop)
    return cores

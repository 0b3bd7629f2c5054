"""What both stacks decide in the same way: the probe, one core per rank, and the root communicator.

Most machines have no Neuron chip, so the modules that only one with a chip needs are imported late.
"""

from __future__ import annotations

import dataclasses
import warnings
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

from accelerators import BaseDevice, DeviceUnavailableError, Peer, Placement, PlacementError, Probe, Ranks, Status
from accelerators_neuron._hardware import INFERENTIA1, Chip, Hardware, find_hardware, require_nodes, unusable
from accelerators_neuron._software import installed_stack, require_software

# AWS documents these as computed in their own arithmetic. Integers pass through float32.
FLOATS = frozenset({"float16", "bfloat16", "float32"})


class NeuronDevice(BaseDevice):
    name = "neuron"
    static_shapes = True
    group_first = True
    visibility_variable = "NEURON_RT_VISIBLE_CORES"

    def probe(self) -> Probe:
        model, stack = None, installed_stack(self.host)
        try:
            hardware = find_hardware(self.host)
            model = hardware.chip.name
            count = self._count_usable_cores(hardware)
        except DeviceUnavailableError as error:
            assert error.probe
            return dataclasses.replace(error.probe, count=0, model=model, stack=stack)
        return Probe(Status.available, count=count, model=model, stack=stack)

    def place(self, ranks: Ranks) -> Placement:
        from accelerators_neuron._cores import VISIBLE, find_cores
        from accelerators_neuron._fabric import efa_env

        index = self.visible_index(ranks)
        if ranks.local_rank is None or ranks.local_world_size is None:
            raise PlacementError(
                f"The launcher ({ranks.launcher}) does not say how many ranks share this host, which Neuron needs to "
                "know. Set LOCAL_RANK and LOCAL_WORLD_SIZE, or call init_process_group() first, which works them out."
            )
        hardware = find_hardware(self.host)
        cores = find_cores(self.host, hardware)
        core, first_chip = str(cores.ids[index]), hardware.granted[0]
        device, stack_env = self._place_on_stack(ranks)
        _warn_of_unlisted_size(hardware.chip, ranks.world_size)
        return Placement(
            device,
            physical=core,
            # Two containers on one host may each have a core 0.
            unique_id=f"NeuronCore {core}" + (f" beside /dev/neuron{first_chip}" if first_chip else ""),
            env={VISIBLE: core, **cores.env, **stack_env, **efa_env(self.host, ranks)},
        )

    def share(self, ranks: Ranks) -> Mapping[str, Any]:
        from accelerators_neuron._fabric import ROOT, users_root

        return {ROOT: users_root(self.host)}

    def agree(self, peers: Sequence[Peer]) -> Mapping[str, str]:
        from accelerators_neuron._fabric import ROOT, agree_on_root

        return {ROOT: agree_on_root(peers)}

    @abstractmethod
    def _place_on_stack(self, ranks: Ranks) -> tuple[str, dict[str, str]]:
        """The torch device of a rank, and the variables from which this stack learns the ranks."""

    def _check_variables(self) -> None:
        """Raise `DeviceUnavailableError` for a malformed variable that only this stack reads."""

    def _count_usable_cores(self, hardware: Hardware) -> int:
        from accelerators_neuron._cores import find_cores
        from accelerators_neuron._fabric import users_root

        if hardware.chip == INFERENTIA1:
            raise unusable(
                Status.no_software,
                "Inf1 is unsupported: it only runs models traced with torch-neuron, and has no torch device",
                "Use an Inf2 or Trainium instance, or set ACCELERATORS_DEVICE=cpu.",
            )
        require_nodes(self.host, hardware)
        require_software(self.host, hardware.chip)
        users_root(self.host)
        self._check_variables()
        return len(find_cores(self.host, hardware).ids)


def _warn_of_unlisted_size(chip: Chip, world_size: int) -> None:
    """AWS's lists disagree with each other, so they are no ground for a refusal."""
    sizes = chip.world_sizes
    if sizes and world_size not in sizes and world_size % sizes[-1]:
        warnings.warn(
            f"AWS lists world sizes of {', '.join(map(str, sizes))} and multiples of {sizes[-1]} for {chip.name}, but "
            f"this job has {world_size} ranks. If its collectives fail or hang, use one of those.",
            stacklevel=1,
        )

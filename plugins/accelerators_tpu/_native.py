"""TPU on torch-tpu, an eager device named `tpu`.

Most functions of `torch.tpu` raise unless torch itself calls them, so this goes through `torch.accelerator`.
"""

from __future__ import annotations

import dataclasses
import importlib
import time
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from functools import cache, cached_property, wraps
from typing import TYPE_CHECKING, Any, TypeVar

from accelerators import ArgumentError, DTypeError, DTypePolicy, Memory, Peer, Placement, PlacementError, Ranks
from accelerators.plugin_utils import release, require_equal_groups, temporary_environ
from accelerators.protocol import Counters
from accelerators_tpu._device import POLICY, TPUDevice
from accelerators_tpu._hardware import Chip, Hardware, Shape
from accelerators_tpu._software import require_torch_for_native, wrong_stack

if TYPE_CHECKING:
    from contextlib import AbstractContextManager
    from pathlib import Path

T = TypeVar("T")

_TOPOLOGY, _ADDRESSES = "TORCH_TPU_TOPOLOGY", "TORCH_TPU_SLICEBUILDER_ADDRESSES"
_PROFILE_ID = "TORCH_TPU_XPROF_SESSION_ID"  # Ranks that share it appear in one profile.
_FIRST_PORT = 8070  # torch-tpu's own default.
_ONE_CHIP = {"TPU_PROCESS_BOUNDS": "1,1,1", "TPU_CHIPS_PER_PROCESS_BOUNDS": "1,1,1"}
_POLICY = dataclasses.replace(
    POLICY, replaced={"complex128": "complex64"}, autocast_alternatives=frozenset({"float16"})
)


class NativeTPU(TPUDevice):
    """torch-tpu expects a parent process to set its launch variables. Here the ranks agree on them instead."""

    device_type = "tpu"
    distributed_backend = "tpu_dist"
    visibility_variable = "TPU_VISIBLE_DEVICES"
    _shape_variable = _TOPOLOGY

    @property
    def dtypes(self) -> DTypePolicy:
        return _POLICY

    @property
    def capabilities(self) -> frozenset[str]:
        return frozenset({"shard", "tensor", "context", "mesh", "split", "profile"})

    def check_groups(self, groups: Sequence[Sequence[int]], ranks: Ranks) -> None:
        require_equal_groups(groups, "torch-tpu")

    @cached_property
    def independent_groups(self) -> bool:
        """Before 0.3, torch-tpu compiles each collective for all sibling groups, which must then run it together."""
        return release(self.host.package_version("torch-tpu")) >= (0, 3)

    def mesh_order(self, shape: Sequence[int]) -> Sequence[int] | None:
        grid = _tpu().distributed.topology_aware_mesh(tuple(shape), allow_split_physical_axes=True)
        return list(grid.flatten().tolist())

    def share(self, ranks: Ranks) -> Mapping[str, Any]:
        from accelerators_tpu import _peers

        offer = _peers.offer(self.place(ranks).env, _TOPOLOGY, _ADDRESSES, ranks.rank)
        return {**offer, "host": _peers.host_name(self.host), _PROFILE_ID: self.host.env.get(_PROFILE_ID)}

    def agree(self, peers: Sequence[Peer]) -> Mapping[str, str]:
        from accelerators_tpu import _peers

        env = _peers.agree_on_addresses(peers, _TOPOLOGY, _ADDRESSES, _peers.address_without_colons)
        if len(peers) > 1:
            given = (peer.shared[_PROFILE_ID] for peer in peers)
            env[_PROFILE_ID] = next(filter(None, given), str(time.time_ns()))
        return env

    def load_runtime(self, ranks: Ranks, placement: Placement) -> None:
        import torch

        from accelerators_tpu._peers import addresses_in_force

        if ranks.world_size > 1:
            addresses_in_force(_ADDRESSES, ranks)
        importlib.import_module("torch_tpu._loader").load()  # Its entry point, in case autoloading is off.
        found = torch.accelerator.current_accelerator()
        if found is None or found.type != "tpu":
            raise RuntimeError(f"torch-tpu found no chip, and torch's accelerator is {found}")
        if _tpu().is_initialized() and self._placement_by_vendor() != (str(ranks.world_size), placement.physical):
            raise PlacementError(
                f"The TPU runtime was already started with another placement than rank {ranks.rank} of "
                f"{ranks.world_size} on chip {placement.physical}. Call init_process_group() before the first tpu "
                "tensor, and before torch.manual_seed(), which starts the runtime too."
            )
        # The first tensor starts the runtime. With WORLD_SIZE set, that would demand all the launch variables.
        with temporary_environ({"WORLD_SIZE": None}) if _TOPOLOGY not in placement.env else nullcontext():
            torch.zeros(1, device=placement.device).cpu()
        # torch.utils.checkpoint replays a device's generator only if its module has this, which torch.tpu lacks.
        _tpu()._initialized = True
        _refuse_cdouble()

    def bind_thread(self, placement: Placement) -> None:
        import torch

        torch.accelerator.set_device_index(0)

    def get_generator_state(self) -> Any:
        # On torch 2.13, torch.tpu.get_rng_state() raises and names a replacement that torch does not have yet.
        return _tpu().default_generators[0].get_state()

    def set_generator_state(self, state: Any) -> None:
        _tpu().set_rng_state(state)

    def synchronize(self) -> None:
        self.activate()
        import torch

        torch.accelerator.synchronize()

    def memory(self) -> Memory:
        self.activate()
        import torch

        try:
            statistics: Mapping[str, int] = torch.accelerator.memory_stats()
        except RuntimeError:  # The allocator need not keep any.
            statistics = {}
        properties = _tpu().get_device_properties()
        return Memory(
            used=statistics.get("allocated_bytes.all.current"),
            peak=statistics.get("allocated_bytes.all.peak"),
            total=getattr(properties, "hbm_bytes_per_device", None) or properties.total_memory,  # Renamed in 0.3.
        )

    def profiler(self, folder: Path) -> AbstractContextManager[object]:
        from torch.profiler import ProfilerActivity, profile

        if any(mark in str(folder) for mark in ',"\\'):
            raise ArgumentError(
                f"torch-tpu's profiler would misread the path {folder}. Give one without a comma, quote or backslash."
            )
        return profile(
            activities=[ProfilerActivity.CPU, ProfilerActivity.PrivateUse1],
            experimental_config=_tpu().profiler.TpuProfilerConfig(run_dir=folder),
            on_trace_ready=lambda run: run.export_chrome_trace(str(folder / "trace.json")),
        )

    def counters(self) -> Counters:
        self.activate()
        misses = getattr(_tpu(), "_get_cache_misses", None)  # It is private, so a later release may drop it.
        return Counters(compilations=misses() if misses else None)

    def compile(self, module: T, **options: Any) -> T:
        return super().compile(module, **{"backend": "tpu", **options})

    def _check_stack(self, chips: Sequence[Chip]) -> None:
        if not chips[0].node.startswith("/dev/vfio/"):
            raise wrong_stack("native", f"torch-tpu finds only chips in /dev/vfio, but this host has {chips[0].node}")
        require_torch_for_native(self.host)

    def _job_env(self, hardware: Hardware, ranks: Ranks, shape: Shape | None, chip: int) -> dict[str, str]:
        from accelerators_tpu import _peers, _topology

        users, size = self.host.env, ranks.world_size
        two_cores = hardware.generation.entries_per_chip > 1
        # torch-tpu has no topology for one core of two, so there `load_runtime` hides WORLD_SIZE from it.
        if size == 1 and ("WORLD_SIZE" not in users or (two_cores and not users.get(_TOPOLOGY))):
            # Without WORLD_SIZE, torch-tpu sets no bounds, and libtpu would wait for a slice's other hosts.
            return {} if two_cores else dict(_ONE_CHIP)
        addresses = _peers.parse_addresses(users.get(_ADDRESSES, ""), size)
        checks = {
            _TOPOLOGY: (_topology.shape_of_size(users.get(_TOPOLOGY, ""), size), f"a topology of {size}"),
            _ADDRESSES: (
                addresses and all(each.count(":") == 1 for each in addresses),
                "one host:port per rank, not IPv6",
            ),
        }
        misfits = {name: need for name, (fits, need) in checks.items() if users.get(name, "").strip() and not fits}
        _peers.refuse_presets(users, misfits, ranks)
        if shape is None:
            raise _topology.unknown_slice(_TOPOLOGY, ranks)
        # The runtime requires MASTER_ADDR and MASTER_PORT, although it does not use them.
        env = {"MASTER_ADDR": "localhost", "MASTER_PORT": "29500", **ranks.to_env()}
        env[_TOPOLOGY] = _topology.format_shape(shape)
        if addresses or size == 1:
            env[_ADDRESSES] = ",".join(addresses or [f"localhost:{_FIRST_PORT + chip}"])
        return env

    def _placement_by_vendor(self) -> tuple[str, str]:
        """The world size and the chip that a runtime takes from the user's own variables."""
        env = self.host.env
        mask = env.get(self.visibility_variable, "")
        default = env.get("LOCAL_RANK", "0") if "WORLD_SIZE" in env else "0"
        return env.get("WORLD_SIZE", "1"), mask if mask.isdecimal() else default


@cache
def _refuse_cdouble() -> None:
    """torch-tpu's own error names no remedy."""
    import torch

    stock = torch.Tensor.cdouble  # type: ignore[attr-defined]

    @wraps(stock)
    def cdouble(tensor: torch.Tensor, **options: Any) -> Any:
        if tensor.device.type == "tpu":
            raise DTypeError("torch-tpu has no complex128. Use cfloat(), or run this part on the CPU.")
        return stock(tensor, **options)

    setattr(torch.Tensor, stock.__name__, cdouble)


def _tpu() -> Any:
    import torch

    return torch.get_device_module("tpu")

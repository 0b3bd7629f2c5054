"""What the built-in devices share."""

from __future__ import annotations

from functools import cached_property

from accelerators._utils.parsing import release
from accelerators.base import BaseDevice

_FIRST_TO_SHARD = (2, 8)  # The first torch whose `fully_shard` can be told to reduce with plain sums.


class BuiltinDevice(BaseDevice):
    """A device that needs nothing but torch, whose release therefore decides what the device can do."""

    @property
    def capabilities(self) -> frozenset[str]:
        if self._lacks_collectives:
            return frozenset({"split"})
        return frozenset({"mesh", "split"} if self._torch_is_before(_FIRST_TO_SHARD) else {"shard", "mesh", "split"})

    def remedy_for(self, capability: str) -> str | None:
        if capability not in ("shard", "mesh") or capability in self.capabilities:
            return None
        if self._lacks_collectives:
            return f"Here {self.name} has only gloo, on which torch does not shard its tensors. Use data_parallel()."
        return f"Install torch {'.'.join(map(str, _FIRST_TO_SHARD))} or later."

    @property
    def _lacks_collectives(self) -> bool:
        """Whether the device has no collective library of its own."""
        return self.distributed_backend == "gloo" and self.device_type != "cpu"

    @cached_property
    def _torch_release(self) -> tuple[int, ...]:
        return release(self.host.package_version("torch"))

    def _torch_is_before(self, wanted: tuple[int, int]) -> bool:
        """False if the release is unknown."""
        return () < self._torch_release < wanted

"""Intel's GPUs."""

from __future__ import annotations

from accelerators.builtin._gpu import intel
from accelerators.builtin._gpu.device import GPUDevice
from accelerators.builtin._gpu.inventory import Inventory, unusable
from accelerators.builtin._policies import THROUGH_HOST, torch_release, without_float64
from accelerators.dtypes import DTypePolicy
from accelerators.protocol import Placement, Ranks, Status


class XPUDevice(GPUDevice):
    name = device_type = "xpu"
    priority = 40
    visibility_variable = intel.MASK
    _has_float64: bool | None = None
    """The runtime's word, once it has started."""

    @property
    def distributed_backend(self) -> str:
        return "gloo" if self.host.platform == "win32" else "xccl"

    @property
    def dtypes(self) -> DTypePolicy:
        policy = THROUGH_HOST if self.distributed_backend == "gloo" else super().dtypes
        has_float64 = self._has_float64
        if has_float64 is None:
            has_float64 = all(gpu.model != intel.ARC_A for gpu in self._survey().visible)
        return policy if has_float64 else without_float64(policy)

    def load_runtime(self, ranks: Ranks, placement: Placement) -> None:
        import torch

        super().load_runtime(ranks, placement)
        self._has_float64 = torch.xpu.get_device_properties(placement.device).has_fp64

    def _survey(self) -> Inventory:
        return intel.survey(self.host, self._bus) or unusable(Status.no_hardware, "No Intel compute GPU was found")

    def _backend_takes_device(self) -> bool:
        return super()._backend_takes_device() and torch_release(self.host) >= (2, 8)

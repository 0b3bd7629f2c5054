"""Which tensors of a collective travel on the device, and which through the host."""

from __future__ import annotations

from collections.abc import Callable

import torch

from accelerators.distributed.collectives.flat_tree import Parcel


class Routes:
    """Host tensors stay on the host. So must a device tensor that the backend cannot carry exactly."""

    def __init__(self, parcel: Parcel, device: torch.device, carried: Callable[[torch.Tensor], bool]) -> None:
        self.on_device: dict[str, torch.Tensor] = {}
        self.on_host: dict[str, torch.Tensor] = {}
        self._homes: dict[str, torch.device] = {}
        for path, tensor in parcel.tensors.items():
            if tensor.is_cpu:
                self.on_host[path] = tensor
            elif tensor.device == device and carried(tensor):
                self.on_device[path] = tensor
            else:
                self.on_host[path] = tensor.cpu()
                self._homes[path] = tensor.device

    def homeward(self, results: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        """The results of the tensors that made a detour, back on their devices."""
        return {path: results[path].to(home) for path, home in self._homes.items()}

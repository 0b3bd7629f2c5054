"""The vendor-free engine of the simulator, on which a plugin builds its presets."""

from accelerators._interfaces.preset import Preset
from accelerators.simulation._device_locks import claim

__all__ = ["Preset", "claim"]

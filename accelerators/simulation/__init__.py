"""The vendor-free engine of the simulator, on which a plugin builds its presets."""

from accelerators.simulation._claims import claim
from accelerators.simulation._preset import Preset

__all__ = ["Preset", "claim"]

"""Every error and warning of the library. A message says what was found, why it is wrong and what to do."""

from __future__ import annotations

from accelerators._probe import Probe


class AcceleratorError(Exception):
    """The base of every error that this library raises."""


class ArgumentError(AcceleratorError, ValueError):
    """An argument that cannot be used, such as a seed out of range or a container that holds itself."""


class DeviceUnavailableError(AcceleratorError):
    """The device cannot be used here. `probe` holds its status, the reason and the remedy."""

    def __init__(self, message: str, probe: Probe | None = None) -> None:
        super().__init__(message)
        self.probe = probe


class UnknownDeviceError(AcceleratorError):
    """No plugin registers a device or a simulator preset of that name."""


class UnsupportedError(AcceleratorError):
    """The device's stack or wiring cannot do this. The message says what would work."""


class LauncherError(AcceleratorError):
    """The launcher's variables are malformed, incomplete or contradictory."""


class PlacementError(AcceleratorError):
    """This rank cannot be given a device of its own."""


class RendezvousError(AcceleratorError):
    """The ranks could not form a process group."""


class CollectiveError(AcceleratorError):
    """A collective was misused, or another rank failed or left."""


class DTypeError(AcceleratorError):
    """A value or dtype does not fit the device."""


class CheckpointError(AcceleratorError):
    """A checkpoint could not be written or read."""


class SnapshotError(AcceleratorError):
    """A host snapshot could not be written or read."""


class PluginError(AcceleratorError):
    """Plugins conflict, or one broke its contract."""


class FallbackWarning(UserWarning):
    """The automatic choice is the CPU, although an accelerator is present but unusable or a plugin is broken."""


class RecompileWarning(UserWarning):
    """Batch shapes keep changing, or differ between ranks, on a device that compiles again for each new shape."""

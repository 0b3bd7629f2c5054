"""The built-in devices, registered through the same hook as any plugin's."""

from accelerators.builtin.cpu import CPUDevice
from accelerators.hookspecs import hookimpl
from accelerators.host import Host
from accelerators.protocol import Device


@hookimpl
def accelerators_devices(host: Host) -> list[Device]:
    return [CPUDevice(host)]

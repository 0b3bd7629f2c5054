"""The built-in devices, registered through the same hook as any plugin's."""

from accelerators.builtin.cpu import CPUDevice
from accelerators.builtin.cuda import CUDADevice
from accelerators.builtin.mps import MPSDevice
from accelerators.builtin.xpu import XPUDevice
from accelerators.hookspecs import hookimpl
from accelerators.host import Host
from accelerators.protocol import Device


@hookimpl
def accelerators_devices(host: Host) -> list[Device]:
    return [CUDADevice(host), XPUDevice(host), MPSDevice(host), CPUDevice(host)]

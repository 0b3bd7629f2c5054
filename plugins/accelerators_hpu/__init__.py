from accelerators import Device, Host, hookimpl


@hookimpl
def accelerators_devices(host: Host) -> list[Device]:
    return []

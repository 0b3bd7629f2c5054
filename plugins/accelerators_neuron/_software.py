"""Which of the two stacks named torch-neuronx is installed, and whether it can work."""

from __future__ import annotations

from accelerators import Host, Status
from accelerators.plugin_utils import release, unusable
from accelerators_neuron._hardware import Chip

_PLACEHOLDER = "1.0"  # PyPI holds a package of this version under each of AWS's names; importing it raises.
_FIRST_NATIVE = (2, 10)
_INDEX = "--extra-index-url https://pip.repos.neuron.amazonaws.com"
_REQUIREMENTS = {
    # AWS pairs this stack with that compiler. Later ones refuse the integer operations that it rounds.
    "xla": "'torch-neuronx==2.9.*' 'neuronx-cc==2.27.*'",
    "native": "'torch-neuronx==2.14.*' 'neuronx-cc==2.*'",
}


def installed_stack(host: Host) -> str | None:
    version = host.package_version("torch-neuronx")
    if version is None or version == _PLACEHOLDER:
        return None
    return "native" if _torch_release(version) >= _FIRST_NATIVE else "xla"


def require_software(host: Host, chip: Chip) -> None:
    installed = installed_stack(host)
    stack = installed or ("native" if chip.fuses_cores else "xla")
    install = f"pip install {_REQUIREMENTS[stack]} {_INDEX}"
    for name in ("torch-neuronx", "libneuronxla", "torch-xla") if stack == "xla" else ("torch-neuronx",):
        version = host.package_version(name)
        if version is None:
            raise unusable(Status.no_software, f"{name} is not installed", f"Run: {install}")
        if version == _PLACEHOLDER:
            reason = f"{name} {version} is PyPI's placeholder, not AWS's package"
            raise unusable(Status.no_software, reason, f"Run: pip uninstall -y {name} && {install}")
    ours = host.package_version("torch-neuronx") or ""
    needed = ".".join(map(str, _torch_release(ours)))
    for name in ("torch", "torch-xla") if stack == "xla" else ("torch",):
        version = host.package_version(name)
        if _torch_release(version or "") != _torch_release(ours):
            found = f"{name} {version} is installed" if version else f"{name} is not installed"
            reason = f"torch-neuronx {ours} needs {name} {needed}, but {found}"
            raise unusable(Status.no_software, reason, f"Run: pip install '{name}=={needed}.*'")


def _torch_release(version: str) -> tuple[int, ...]:
    """On both stacks, and in torch-xla, the first two fields name the torch release."""
    return release(version)[:2]

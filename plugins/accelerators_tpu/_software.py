"""Which of the two stacks is installed, and whether it can drive this generation."""

from __future__ import annotations

from accelerators import Host, Status
from accelerators.plugin_utils import release, unusable
from accelerators_tpu._hardware import Generation

_DISTRIBUTIONS = {"xla": "torch-xla", "native": "torch-tpu"}
_INSTALL = {"xla": "pip install 'torch==2.9.*' 'torch-xla[tpu]==2.9.*'", "native": "pip install --upgrade torch-tpu"}
_FIRST_NATIVE_TORCH = (2, 11)
# By release of torch-tpu, whose wheel holds one extension for each release of torch.
_LAST_NATIVE_TORCH: dict[tuple[int, ...], tuple[int, int]] = {(0, 2): (2, 15)}


def installed_stack(host: Host) -> str | None:
    found = [stack for stack, name in _DISTRIBUTIONS.items() if host.package_version(name)]
    if len(found) == 2:  # They need different releases of torch, so only one can load.
        return "native" if release(host.package_version("torch")) >= _FIRST_NATIVE_TORCH else "xla"
    return found[0] if found else None


def require_stack(host: Host, generation: Generation) -> None:
    stack = installed_stack(host)
    if stack is None:
        stacks = ["xla"] if generation.dropped_by_native else list(generation.oldest)
        remedy = "Run: " + ", or else: ".join(_INSTALL[each] for each in stacks)
        raise unusable(Status.no_software, "Neither torch-xla nor torch-tpu is installed", remedy)
    name = _DISTRIBUTIONS[stack]
    version = host.package_version(name)
    if stack not in generation.oldest:
        raise wrong_stack(stack, f"{name} does not support TPU {generation.name}")
    if stack == "native" and generation.dropped_by_native and release(version) >= release(generation.dropped_by_native):
        raise wrong_stack(stack, f"{name} {version} no longer supports TPU {generation.name}")
    if release(version) < release(generation.oldest[stack]):
        reason = f"TPU {generation.name} needs {name} {generation.oldest[stack]} or later, but {version} is installed"
        raise unusable(Status.no_software, reason, f"Run: {_INSTALL[stack]}")
    if not any(map(host.package_version, ("libtpu", "libtpu-nightly"))) and not host.env.get("TPU_LIBRARY_PATH"):
        requirement = f"{name}{'[tpu]' * (stack == 'xla')}=={version}"
        raise unusable(Status.no_software, "libtpu is not installed", f"Run: pip install '{requirement}'")


def require_torch_for_native(host: Host) -> None:
    version, torch = host.package_version("torch-tpu"), host.package_version("torch")
    first, last = _FIRST_NATIVE_TORCH, _LAST_NATIVE_TORCH.get(release(version)[:2])
    if release(torch) < first or (last and release(torch)[:2] > last):
        wanted = f"torch>={first[0]}.{first[1]}" + (f",<{last[0]}.{last[1] + 1}" if last else "")
        found = f"torch {torch} is installed" if torch else "torch is not installed"
        raise unusable(
            Status.no_software, f"torch-tpu {version} needs {wanted}, but {found}", f"Run: pip install '{wanted}'"
        )


def wrong_stack(stack: str, reason: str) -> Exception:
    other = "native" if stack == "xla" else "xla"
    return unusable(Status.no_software, reason, f"Run: pip uninstall -y {_DISTRIBUTIONS[stack]} && {_INSTALL[other]}")

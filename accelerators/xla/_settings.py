"""What the installed packages and torch_xla's own variables mean, decided without importing it."""

from __future__ import annotations

import dataclasses
import os
import re
from collections.abc import Mapping

from accelerators._utils.parsing import release
from accelerators.dtypes import DTypePolicy
from accelerators.host import Host
from accelerators.protocol import Probe, Status

# As in torch_xla/csrc/dtype.cpp, where the later of the two float switches wins.
_NARROWING_SWITCHES = {
    "XLA_DOWNCAST_BF16": {"float32": "bfloat16", "float64": "float32"},
    "XLA_USE_BF16": {"float32": "bfloat16", "float64": "bfloat16"},
    "XLA_USE_32BIT_LONG": {"int64": "int32", "uint64": "uint32"},
}


def is_on(value: str) -> bool:
    """As torch_xla's C++ reads a switch: `true`, or text that starts with a number other than zero."""
    return value == "true" or re.match(r"\s*[-+]?0*[1-9]", value, re.ASCII) is not None


def with_switches(policy: DTypePolicy, env: Mapping[str, str]) -> DTypePolicy:
    narrowed: dict[str, str] = {}
    for switch, effect in _NARROWING_SWITCHES.items():
        if is_on(env.get(switch, "")):
            narrowed |= effect
    if not narrowed:
        return policy
    return dataclasses.replace(
        policy,
        narrowed={**policy.narrowed, **narrowed},
        reducible=policy.reducible.difference(narrowed),
        gatherable=policy.gatherable.difference(narrowed),
        broadcastable=policy.broadcastable.difference(narrowed),
        integer_casts="int64" not in narrowed,  # With that switch, torch_xla 2.9 cannot lower a cast of int64.
    )


def package_problem(host: Host) -> Probe | None:
    torch, xla = host.package_version("torch"), host.package_version("torch-xla")
    if xla is None:
        remedy = "Install the releases of torch and torch-xla that share their first two version numbers"
        return Probe(Status.no_software, reason="torch-xla is not installed", remedy=remedy)
    if torch is None or _series(torch) != _series(xla):
        found = f"torch {torch} is installed" if torch else "torch is not installed"
        return Probe(
            Status.no_software,
            reason=f"torch-xla {xla} loads only beside torch {_series(xla)}, but {found}",
            remedy=f"Run: pip install 'torch=={_series(xla)}.*'",
        )
    return None


def variable_problem(host: Host, pjrt_device: str) -> Probe | None:
    chosen = host.env.get("PJRT_DEVICE", "")
    if chosen.strip().upper().partition("_")[0] not in ("", pjrt_device) and not _import_chose_device(host):
        return Probe(
            Status.broken,
            reason=f"PJRT_DEVICE={chosen!r} tells torch_xla to run somewhere other than {pjrt_device}",
            remedy=f"Unset PJRT_DEVICE or set it to {pjrt_device}. For the CPU, set ACCELERATORS_DEVICE=cpu",
        )
    if is_on(host.env.get("XLA_USE_SPMD", "")):
        return Probe(
            Status.broken,
            reason="XLA_USE_SPMD is on, and in SPMD mode torch_xla refuses a process group of one device per rank",
            remedy="Unset XLA_USE_SPMD, and do not call torch_xla.runtime.use_spmd()",
        )
    return None


def _import_chose_device(host: Host) -> bool:
    """Whether importing torch_xla set `PJRT_DEVICE` itself. That is only its guess, so the placement replaces it."""
    return all(name in host.env and name not in host.initial_env for name in ("PJRT_DEVICE", "PJRT_DYNAMIC_PLUGINS"))


def _series(version: str) -> str:
    return ".".join(map(str, release(version)[:2]))


def functionalizes() -> bool:
    """Whether torch_xla runs with torch's functionalization. AWS's package turns it off."""
    return not is_on(os.environ.get("XLA_DISABLE_FUNCTIONALIZATION", ""))

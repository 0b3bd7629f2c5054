"""Dtype quirks that xpu and mps share."""

from __future__ import annotations

import dataclasses

from accelerators._utils.parsing import whole_number
from accelerators.dtypes import DTypePolicy
from accelerators.host import Host

THROUGH_HOST = DTypePolicy(reducible=frozenset(), gatherable=frozenset(), broadcastable=frozenset())
"""For a device whose tensors gloo does not serve."""


def without_float64(policy: DTypePolicy) -> DTypePolicy:
    return dataclasses.replace(
        policy,
        replaced={"float64": "float32", "complex128": "complex64"},
        reducible=policy.reducible - {"float64"},
        gatherable=policy.gatherable - {"float64"},
        broadcastable=policy.broadcastable - {"float64"},
    )


def release(version: str | None) -> tuple[int, ...]:
    """The major and minor numbers; where they are unknown, later than any."""
    numbers = [whole_number(part) for part in (version or "").split(".")[:2]]
    return tuple(10**6 if number is None else number for number in numbers)


def torch_release(host: Host) -> tuple[int, ...]:
    return release(host.package_version("torch"))

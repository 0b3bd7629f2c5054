"""Dtype quirks that xpu and mps share."""

from __future__ import annotations

import dataclasses

from accelerators.dtypes import DTypePolicy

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

"""What a device and its backend do to each dtype. Dtypes are named by strings, so this needs no torch."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

# What gloo, nccl and xccl all carry.
_NUMBERS = frozenset({"int8", "uint8", "int32", "int64", "float16", "bfloat16", "float32", "float64"})


@dataclass(frozen=True)
class DTypePolicy:
    """The dtype quirks of a device. The defaults describe one that has none.

    Collectives use the backend directly for the dtypes listed here, and encode the others so that the result is still
    exact. They rely on one thing only: a backend that reduces float32 carries small whole numbers in it unchanged.
    Where `reducible` lacks float32, tensors travel through the host.
    """

    narrowed: Mapping[str, str] = field(default_factory=dict, hash=False)
    """Accepted, but stored in fewer bits while `tensor.dtype` stays: `{"int64": "int32"}`."""
    replaced: Mapping[str, str] = field(default_factory=dict, hash=False)
    """Not accepted, so `to()` casts: `{"float64": "float32"}`."""
    autocast: str | None = "bfloat16"
    """The dtype of `autocast()` without an argument; None where the device has no autocast."""
    autocast_alternatives: frozenset[str] = frozenset({"float16"})
    """The other dtypes that `autocast()` accepts."""
    reducible: frozenset[str] = _NUMBERS
    """Reduced in their own arithmetic by SUM, MIN and MAX. Leave out integers that pass through float32."""
    gatherable: frozenset[str] = _NUMBERS | {"bool"}
    """Copied bit for bit by `all_gather`. Leave out floats where it is built from a sum, which loses -0.0."""
    broadcastable: frozenset[str] = _NUMBERS | {"bool"}
    """Copied bit for bit by `broadcast` into zeroed buffers. The same caution holds."""
    integer_casts: bool = True
    """Whether the device converts every integer type to the others and to float32. If not, the host does."""

"""Kernels that activation adds on Gaudi: fused attention by default, and an early refusal of complex numbers."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from accelerators import DTypeError
from accelerators.upstream import Private, require

require("torch", [Private(f"torch._C:_dispatch_{name}") for name in ("key_for_device", "has_kernel_for_dispatch_key")])

# The operators that make complex numbers from real ones.
_COMPLEX = (
    *("polar", "complex", "view_as_complex", "_fft_r2c", "_fft_c2c", "linalg_eig", "_linalg_eigvals"),
    *(f"fft_{kind}{axes}" for kind in ("fft", "ifft", "hfft", "irfft") for axes in ("", "2", "n")),
)
# These are casts, and a kernel for casts would slow down all the others.
_COMPLEX_METHODS = ("cfloat", "cdouble")


@functools.cache
def register_operators(*, fused_attention: bool) -> Any:
    """They last as long as the returned library, which the cache keeps alive. Anyone else's kernel is kept."""
    kernels: dict[str, Any] = {name: functools.partial(_refuse_complex, name) for name in _COMPLEX}
    if fused_attention:
        kernels["scaled_dot_product_attention"] = _attention
    library: Any = torch.library.Library("aten", "IMPL")
    key = f"Autograd{torch._C._dispatch_key_for_device('hpu')}"
    for name, kernel in kernels.items():
        if not torch._C._dispatch_has_kernel_for_dispatch_key(f"aten::{name}", key):
            library.impl(name, kernel, key)
    for name in _COMPLEX_METHODS:
        setattr(torch.Tensor, name, _off_gaudi(getattr(torch.Tensor, name)))
    return library


def _off_gaudi(method: Any) -> Any:
    @functools.wraps(method)
    def checked(tensor: torch.Tensor, **options: Any) -> Any:
        if tensor.device.type == "hpu":
            _refuse_complex(method.__name__)
        return method(tensor, **options)

    return checked


def _refuse_complex(name: str, *args: Any, **kwargs: Any) -> None:
    raise DTypeError(
        f"Gaudi has no complex numbers, which {name.lstrip('_')} needs. Compute the real and imaginary parts as two "
        "real tensors, as Llama's rotary embedding does with cos and sin, or run this part on the CPU."
    )


def _attention(query: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    """From release 1.23, the bridge takes its fused kernel only while no other backend is allowed."""
    stock = torch.ops.aten.scaled_dot_product_attention.default.decompose
    cuda: Any = torch.backends.cuda  # These flags are those of every device.
    has_users_choice = not (cuda.math_sdp_enabled() and cuda.flash_sdp_enabled())
    has_learned_mask = len(args) > 2 and args[2] is not None and args[2].requires_grad
    if has_users_choice or has_learned_mask or query.dim() != 4 or query.dtype == torch.float64:
        return stock(query, *args, **kwargs)
    with sdpa_kernel([SDPBackend.OVERRIDEABLE]):
        return stock(query, *args, **kwargs)

"""The operators that torch_xla 2.9 gets wrong, aborts on or lacks, and the kernels that replace them.

A kernel takes `stock`, which is torch_xla's own, and then the operator's arguments. It calls `stock` wherever that is
right. `python -m support.sweeps` in the tests finds such operators.
"""

from __future__ import annotations

import functools
import operator
import re
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch

from accelerators.upstream import installed
from accelerators.xla._operators import (
    casts,
    copies,
    experts,
    generic,
    integers,
    layers,
    reads,
    reductions,
    sorting,
    views,
)
from accelerators.xla._settings import functionalizes

Kernel = Callable[..., Any]

KERNELS: dict[str, Kernel] = {
    # Without functionalization, torch builds these views from strides that torch_xla does not follow.
    "split_with_sizes": views.split_with_sizes,
    "as_strided": views.as_strided,
    "unfold": views.unfold,
    "view_as_complex": lambda stock, pairs: torch.view_as_complex_copy(pairs),
    "view_as_real": lambda stock, values: torch.view_as_real_copy(values),
    "diagonal diagonal_copy": views.diagonal,
    # Wrong values.
    "_to_cpu": reads.to_cpu,
    "expand": views.expand,
    "as_strided_ resize_": views.reshape_in_place,
    "as_strided_": views.as_strided_in_place,
    "as_strided_copy": views.as_strided_copy,
    "as_strided_scatter": views.as_strided_scatter,
    "diagonal_scatter": views.diagonal_scatter,
    "amax amin": reductions.of_everything,
    "max max.dim": functools.partial(reductions.extreme, -torch.inf),
    "min min.dim": functools.partial(reductions.extreme, torch.inf),
    "argmax argmin": reductions.position_of_extreme,
    "logsumexp": reductions.logsumexp,
    "norm.Scalar norm.ScalarOpt_dtype norm.ScalarOpt_dim norm.ScalarOpt_dim_dtype": reductions.norm,
    "count_nonzero count_nonzero.dim_IntList": lambda stock, values, dim=None: (values != 0).sum(dim),
    "pixel_shuffle": layers.pixel_shuffle,
    "pixel_unshuffle": layers.pixel_unshuffle,
    "upsample_nearest2d": layers.upsample_nearest,
    "upsample_bilinear2d": layers.upsample_bilinear,
    "elu_backward": layers.elu_backward,
    "native_batch_norm _native_batch_norm_legit": layers.batch_norm,
    "native_batch_norm_backward": layers.batch_norm_backward,
    "avg_pool2d avg_pool3d": generic.on_host_if(lambda *args: len(args) > 6 and args[6] is not None),  # A divisor.
    "_pdist_forward": generic.on_host_if(lambda values, p=2: p in (0, torch.inf)),
    "_linalg_svd _linalg_slogdet": generic.on_host,  # Wrong for a batch of matrices.
    "_chunk_cat": views.chunk_cat,
    "linalg_inv_ex": reductions.inverse,
    "abs": reductions.absolute,
    "div.Tensor_mode": integers.divide,
    "floor_divide": integers.floor_divide,
    "__rshift__.Scalar __rshift__.Tensor bitwise_right_shift.Tensor": integers.shift_right,
    "__irshift__.Scalar __irshift__.Tensor": lambda stock, values, bits: values.copy_(values >> bits),
    "asin erfc erfinv isnan logsumexp": integers.as_floats,
    "cumsum cumprod": integers.accumulate,
    "clamp clamp_min clamp_max": integers.with_promoted_input,
    "_adaptive_avg_pool2d _adaptive_avg_pool3d avg_pool2d avg_pool3d": layers.summing_in_float32,
    "sum sum.dim_IntList mean mean.dim": layers.summing_in_float32,
    "hardtanh_backward": lambda stock, gradient, values, low, high: gradient * ((values > low) & (values < high)),
    # Aborts and errors.
    "slice.Tensor slice_copy.Tensor": views.slice_in_range,
    "slice_scatter": views.slice_scatter_in_range,
    "scatter.value scatter_.value": experts.scatter_number,
    "linalg_eig": generic.on_host,
    "_to_copy": casts.to_copy,
    "nll_loss_forward": layers.nll_loss,
    "clamp_max.Tensor": lambda stock, values, bound: torch.minimum(values, bound),
    "clamp_min.Tensor": lambda stock, values, bound: torch.maximum(values, bound),
    "normal.Tensor_Tensor": lambda stock, *pair, **options: stock(*torch.broadcast_tensors(*pair), **options),
    "repeat": generic.on_host_if(lambda values, repeats: 0 in repeats),
    "masked_scatter masked_scatter_": generic.on_host_if(lambda values, *_: not values.dim()),
    "reflection_pad1d reflection_pad2d reflection_pad3d replication_pad1d replication_pad2d replication_pad3d": (
        generic.on_host_if(lambda values, padding: min(padding) < 0)
    ),
    "roll gather scatter_add scatter_add_ cumsum cumprod _cdist_forward native_layer_norm": (
        generic.on_host_if(generic.has_empty)
    ),
    "index_copy index_copy_ index_add index_add_ index_select": experts.with_plain_index,
    "gather scatter_add scatter_add_ scatter.src scatter_.src scatter_.value scatter.value": experts.with_plain_index,
    "index_fill.int_Scalar index_fill_.int_Scalar index_fill.int_Tensor index_fill_.int_Tensor": (
        experts.with_plain_index
    ),
}
# These kernels run above autograd too, which then differentiates them, because the stock gradient is wrong as well.
_DIFFERENTIATED = """
    as_strided as_strided_copy as_strided_scatter unfold upsample_nearest2d upsample_bilinear2d avg_pool2d avg_pool3d
    _pdist_forward nll_loss_forward native_layer_norm reflection_pad1d reflection_pad2d reflection_pad3d
    replication_pad1d replication_pad2d replication_pad3d linalg_eig _grouped_mm
"""
# torch_xla refuses a `dim` for a tensor without dimensions, where torch takes 0 and -1.
_REFUSING_SCALARS = """
    sum.dim_IntList mean.dim prod.dim_int all.dim any.dim max.dim min.dim amax amin argmax argmin logsumexp
    norm.ScalarOpt_dim norm.ScalarOpt_dim_dtype cumsum cumprod cummax _softmax _softmax_backward_data _log_softmax
    _log_softmax_backward_data sort sort.stable topk kthvalue gather index_select index_add index_copy
    index_fill_.int_Scalar index_fill_.int_Tensor scatter.src scatter.value scatter.reduce scatter.value_reduce
    scatter_.src scatter_.value scatter_add scatter_add_ index_add_ index_copy_
    scatter_reduce.two squeeze_copy.dim squeeze_copy.dims
"""
# torch_xla refuses these without functionalization, although torch's own kernels work there.
_NEEDING_FUNCTIONALIZATION = """
    affine_grid_generator block_diag diag_embed diagonal_backward _euclidean_dist narrow_copy _trilinear mvlgamma
    linalg_pinv.atol_rtol_tensor
"""
_LACKING: dict[str, Kernel] = {"histc": experts.histc, "_grouped_mm": experts.grouped_mm}
_WITHOUT_SORT: dict[str, Kernel] = {
    "topk": sorting.topk,
    "sort": sorting.sort,
    "sort.stable": sorting.sort,
    "kthvalue": sorting.kthvalue,
}


@functools.cache
def register_operators(compiles_sort: bool) -> Any:
    """The kernels last as long as the returned library, which the cache keeps alive."""
    kernels: dict[str, list[Kernel]] = {}
    for name, kernel in _rows(compiles_sort):
        kernels.setdefault(name, []).append(kernel)
    library: Any = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch warns when a kernel is replaced.
        for name in _without_gradient():
            for key in ("XLA", "AutogradXLA"):
                library.impl(name, _overload(name).decompose, key)
        library.impl("_pack_padded_sequence", layers.pack_padded_sequence, "AutogradXLA")
        # Functionalization does not know this one, since the plain operator has its arguments in another order.
        library.impl("polygamma_", lambda values, n: values.copy_(torch.polygamma(n, values.clone())), "AutogradXLA")
        for name in ("max_pool2d", "max_pool3d") if installed("torch", since="2.9") else ():
            stock = torch.library.get_kernel(_overload(name), "AutogradXLA").call_boxed
            kernel = functools.partial(layers.max_pool, _overload(name), stock)
            library.impl(name, kernel, "AutogradXLA", with_keyset=True)
        for name, layered in kernels.items():
            for variant in _out_variants(name) if layered != [generic.scalar_on_host] else ():
                library.impl(variant, functools.partial(generic.into_out, _overload(name), variant), "XLA")
            if (in_place := re.sub(r"\.|$", r"_\g<0>", name, count=1)) not in kernels and _is_xlas_own(in_place):
                library.impl(in_place, functools.partial(generic.in_place, _overload(name)), "XLA")
            for key, kernel in _by_key(name, layered):
                library.impl(name, kernel, key, with_keyset=True)
    return library


def _rows(compiles_sort: bool) -> Iterator[tuple[str, Kernel]]:
    """Each operator with a kernel for it. Of several for one operator, the later runs first."""
    table = KERNELS | {name: kernel for name, kernel in _LACKING.items() if _is_lacking(name)}
    table |= {} if compiles_sort else _WITHOUT_SORT
    table[_REFUSING_SCALARS] = generic.scalar_on_host
    if not functionalizes():
        table[_NEEDING_FUNCTIONALIZATION] = generic.torchs_own
        table["mvlgamma"] = integers.as_floats
    return ((name, kernel) for names, kernel in table.items() for name in names.split())


def _by_key(name: str, kernels: list[Kernel]) -> Iterator[tuple[str, Kernel]]:
    overload = _overload(name)

    def layered(stock: Kernel, /, *args: Any, **kwargs: Any) -> Any:
        for kernel in kernels:
            stock = functools.partial(kernel, generic.Stock(overload, stock))
        return stock(*args, **kwargs)

    if not installed("torch", since="2.9"):
        # Older releases cannot call a kernel that was replaced, but can reach it from above, through autograd's.
        autograd = functools.partial(overload._op_dk, torch.DispatchKey.Autograd)
        yield "AutogradXLA", lambda keys, /, *args, **kwargs: layered(autograd, *args, **kwargs)
        return
    below, above = (torch.library.get_kernel(overload, key).call_boxed for key in ("XLA", "AutogradXLA"))
    yield "XLA", lambda keys, /, *args, **kwargs: layered(functools.partial(below, keys), *args, **kwargs)

    # These make views out of other views, or copies that need a version counter of their own.
    always = name == "unfold" or (name == "as_strided" and not functionalizes())

    def differentiated(keys: Any, /, *args: Any, **kwargs: Any) -> Any:
        if always or (torch.is_grad_enabled() and any(getattr(each, "requires_grad", False) for each in args)):
            return layered(functools.partial(above, keys), *args, **kwargs)
        return above(keys, *args, **kwargs)

    if name in _DIFFERENTIATED.split():
        yield "AutogradXLA", differentiated
    elif name in ("view_as_complex", "view_as_real") and not functionalizes():
        yield "AutogradXLA", lambda keys, values: copies.watched(above(keys, values).clone(), name)


def _without_gradient() -> list[str]:
    """The operators, such as `std` and `selu`, whose XLA kernel hides the decomposition that autograd needs."""
    registered = sorted(_registered_for_xla())
    names = [name.removeprefix("aten::") for name in registered if re.match("aten::[a-z]", name)]  # Public ones.
    return [
        name
        for name in names
        if _has_kernel(name, "CompositeImplicitAutograd")
        and not (_has_kernel(name, "Autograd") or _has_kernel(name, "AutogradXLA"))
    ]


def _out_variants(name: str) -> list[Any]:
    """The overloads with `out=`, which torch_xla sends straight to its own kernel."""

    def inputs(overload: Any) -> list[tuple[str, str]]:
        return [(each.name, str(each.type)) for each in overload._schema.arguments if not each.is_out]

    own = _overload(name)
    siblings = (getattr(own.overloadpacket, each) for each in own.overloadpacket.overloads())
    found = (each for each in siblings if each is not own and inputs(each) == inputs(own))
    return [each for each in found if _has_kernel(each.name().removeprefix("aten::"), "XLA")]


def _is_xlas_own(name: str) -> bool:
    """Whether torch_xla has a kernel of this name. That of an in-place form calls its own, not our replacement."""
    return f"aten::{name}" in _registered_for_xla()


@functools.cache
def _registered_for_xla() -> frozenset[str]:
    return frozenset(torch._C._dispatch_get_registrations_for_dispatch_key("XLA"))


def _is_lacking(name: str) -> bool:
    return hasattr(torch.ops.aten, name) and not _has_kernel(name, "XLA")


def _has_kernel(name: str, key: str) -> bool:
    return torch._C._dispatch_has_kernel_for_dispatch_key(f"aten::{name}", key)


def _overload(name: str) -> Any:
    return operator.attrgetter(name if "." in name else f"{name}.default")(torch.ops.aten)

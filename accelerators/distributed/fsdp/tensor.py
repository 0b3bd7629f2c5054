"""`Shard`: a tensor that has the whole shape and acts as the whole, though a rank stores only its part.

An operation runs on the parts if `parts.on_parts` can do so. Any other runs on gathered copies, and what it writes to
them goes back into the shards. Both kinds may be collectives.
"""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from typing import Any, NoReturn, cast

import torch
from torch import Tensor
from torch.utils import _pytree as pytree
from torch.utils.hooks import RemovableHandle

from accelerators._compat import fsdp as private
from accelerators.distributed.fsdp.calls import Call, stamp
from accelerators.distributed.fsdp.exchange import Sharding, filtered, sharding_of
from accelerators.distributed.fsdp.parts import LIKE, on_parts
from accelerators.distributed.fsdp.precision import dtype_beside, writes
from accelerators.distributed.layout.dtensors import is_dtensor
from accelerators.errors import UnsupportedError

# What reads no values. Of the properties, only those in `_VIEWS` do.
_METADATA = frozenset(
    """__get__ __set__ __delete__ __len__ __hash__ __dir__ __format__ __setstate__ size dim ndimension numel nelement
    stride storage_offset element_size get_device result_type has_names is_contiguous is_floating_point is_complex
    is_signed is_conj is_neg is_inference is_same_size is_pinned is_shared _is_view _is_zerotensor requires_grad_ detach
    detach_ retain_grad register_hook register_post_accumulate_grad_hook grad backward
    _has_compatible_shallow_copy_type""".split()  # noqa: SIM905
)
_VIEWS = frozenset({"T", "mT", "H", "mH", "real", "imag"})
_FACTORIES = frozenset({"new", "new_empty", "new_empty_strided", "new_full", "new_ones", "new_tensor", "new_zeros"})


def _torch_function(
    cls: type, func: Any, types: object, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
) -> Any:
    kwargs, name = kwargs or {}, getattr(func, "__name__", "").partition(".")[0]
    if name == "__get__" and (attribute := getattr(func.__self__, "__name__", "")) in _VIEWS:
        name = attribute
    with private.plain_functions():
        return func(*args, **kwargs) if name in _METADATA else _operate(func, name, args, kwargs)


class Shard(Tensor):
    """Each engine has a subclass."""

    _sharding: Sharding
    _local_tensor: Tensor

    __torch_function__: Any = classmethod(_torch_function)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: object, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        """For calls that come from C++, such as those by which autograd accumulates a gradient."""
        name, first = func.overloadpacket.__name__, args[0]
        with torch.overrides.enable_reentrant_dispatch(), private.plain_functions(), torch.no_grad():
            if name in ("detach", "alias"):
                with torch.inference_mode(first.is_inference()):
                    return first.with_local(first._local_tensor)
            if name == "new_empty_strided" and tuple(args[1]) == first.shape:
                return first.with_local(torch.empty_like(first._local_tensor, dtype=(kwargs or {}).get("dtype")))
            return _operate(func, name, args, kwargs or {})

    def with_local(self, local: Tensor) -> Tensor:
        """A shard that is spread as this one is, and whose part on this rank is `local`."""
        return self._sharding.wrap(local)

    def full_tensor(self, *, grad_placements: object = None) -> Tensor:
        """A whole copy. Every rank calls it."""
        with Call([self], [self.dtype]).running() as (whole,):
            return _joined(whole)

    @property
    def data(self) -> Tensor:
        return self.with_local(self._local_tensor)

    @data.setter
    def data(self, value: Tensor) -> None:
        if value.shape != self.shape:
            raise UnsupportedError(
                f"{self._sharding.name} is sharded, so its shape cannot change from {list(self.shape)} to "
                f"{list(value.shape)}. Resize it before shard()."
            )
        if (local := self._sharding.local_of(value)) is None:
            with torch.no_grad():
                whole = value.full_tensor() if hasattr(value, "full_tensor") else value
                local = self._sharding.cut(whole).to(self.device)
        self._become(cast(Shard, self.with_local(local)))

    def _become(self, other: Shard) -> None:
        if (other.dtype, other.device) != (self.dtype, self.device):
            cast(Any, Tensor.data).__set__(self, other)
        self._local_tensor = other._local_tensor

    def register_hook(self, hook: Callable[[Tensor], Tensor | None]) -> RemovableHandle:
        """A hook's result may be whole, as that of `gradient * mask` is. Each rank then keeps its part."""

        @functools.wraps(hook)
        def giving_a_shard(gradient: Tensor) -> Tensor | None:
            result = hook(gradient)
            if result is None or isinstance(result, Shard) or not isinstance(gradient, Shard):
                return result
            return gradient.with_local(gradient._sharding.cut(result))

        return cast(RemovableHandle, super().register_hook(giving_a_shard))  # type: ignore[no-untyped-call]

    def data_ptr(self) -> int:
        """Libraries compare these to find tied weights. It is no valid address, or a kernel would overrun the part."""
        return (self._local_tensor.data_ptr() or id(self._local_tensor)) | 1 << 62

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Shard(shape={list(self.shape)}, local={self._local_tensor!r})"

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        clone = self.with_local(self._local_tensor.clone())
        if isinstance(self, torch.nn.Parameter):
            return torch.nn.Parameter(clone, self.requires_grad)
        clone.requires_grad_(self.requires_grad).grad = copy.deepcopy(self.grad, memo) if self.is_leaf else None
        return clone

    def _refuse_to_store(self, *_: object) -> NoReturn:
        message = (
            f"{self._sharding.name} is sharded, so a rank has only a part of it to store. Call "
            "device.full_state_dict(model) on every rank and save the result, or use Checkpoints."
        )
        # Often rank 0 saves alone, and the others would go on to read a file that is not there.
        cast(Any, self._sharding.exchange.group).note_refusal("pickle", message)
        raise UnsupportedError(message)

    __reduce_ex__ = storage = _refuse_to_store

    def untyped_storage(self) -> NoReturn:
        private.stop_compiler("Code that uses a sharded parameter outside its module's call cannot be compiled.")
        self._refuse_to_store()


class _Copy:
    """A shard's whole values, gathered for an operation."""

    def __init__(self, shard: Shard, whole: Tensor) -> None:
        self.shard, self.whole, self._stamp, self._version = shard, whole, stamp(shard), whole._version

    @torch.no_grad()
    def refresh(self) -> None:
        if self._stamp != stamp(self.shard):
            self.whole.copy_(self.shard.full_tensor())
            self._stamp, self._version = stamp(self.shard), self.whole._version

    @torch.no_grad()
    def write_back(self) -> None:
        if self._version != self.whole._version:
            sharding = self.shard._sharding
            assert sharding.exchange.group
            # Rank 0's values, since the ranks may have drawn different random numbers.
            self.shard._local_tensor.copy_(sharding.cut(sharding.exchange.group.broadcast(self.whole.detach())))
            torch.autograd.graph.increment_version(self.shard)
            self._stamp, self._version = stamp(self.shard), self.whole._version


class _View(Tensor):
    """A view of a gathered copy, such as `weight[0]` or `weight.T`. It follows the shard, and writes through to it."""

    _copy: _Copy

    __torch_function__: Any = classmethod(_torch_function)

    def detach(self) -> Tensor:
        return _as_view(Tensor.detach(self), self._copy)

    data = property(detach)


def _as_view(tensor: Tensor, of: _Copy) -> Tensor:
    tensor.__class__ = _View
    vars(tensor)["_copy"] = of
    return tensor


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _operate(func: Any, name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    if args and isinstance(args[0], Shard) and (name in _FACTORIES or (name == "type" and not args[1:])):
        return func(args[0]._local_tensor, *args[1:], **kwargs)
    if name in ("to", "type_as") and args[1:] and isinstance(args[1], Shard):
        args = (args[0], args[1]._local_tensor.new_empty(()), *args[2:])
    operands = [*args, *kwargs.values()]
    operands += [item for each in operands if isinstance(each, (list, tuple)) for item in each]
    for each in operands:
        if type(each) is _View:
            each._copy.refresh()
    recorded = torch.is_grad_enabled() and any(isinstance(each, Tensor) and each.requires_grad for each in operands)
    local = (name in LIKE or not recorded) and any(isinstance(each, Shard) for each in operands)
    if local and (result := on_parts(func, name, args, kwargs)) is not NotImplemented:
        return result
    if torch.is_inference_mode_enabled():  # Tensors that are made in that mode record neither writes nor views.
        with torch.inference_mode(False), torch.no_grad():
            return _on_wholes(func, name, args, kwargs)
    return _on_wholes(func, name, args, kwargs)


def _on_wholes(func: Any, name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    leaves, structure = pytree.tree_flatten((tuple(args), dict(kwargs)))
    shards = [leaf for leaf in leaves if isinstance(leaf, Shard)]
    beside = [] if writes(name, kwargs) else [leaf for leaf in leaves if not isinstance(leaf, (Shard, _View))]
    copies: dict[int, _Copy] = {}
    with ExitStack() as calls:

        def whole(leaf: Any) -> Any:
            if type(leaf) is _View:
                copies[id(leaf._copy)] = leaf._copy
                return leaf.to(dtype_beside(beside, leaf.dtype, leaf._copy.shard._sharding.dtype))
            if not isinstance(leaf, Tensor) or (shard := _as_shard(leaf, shards)) is None:
                return leaf.full_tensor() if is_dtensor(leaf) and not stays_split else leaf
            if id(leaf) not in copies:
                call = Call([shard], [dtype_beside(beside, shard.dtype, shard._sharding.dtype)], beside)
                (gathered,) = calls.enter_context(call.running())
                copies[id(leaf)] = _Copy(shard, gathered if stays_split else _joined(gathered))
            return copies[id(leaf)].whole

        # Beside the activations of tensor parallelism, a weight is what it would be inside its module's call.
        stays_split = any(is_dtensor(leaf) and leaf.grad_fn is not None for leaf in beside)
        args, kwargs = pytree.tree_unflatten([whole(leaf) for leaf in leaves], structure)
        result = func(*args, **kwargs)
        # Another package's kernel, such as an 8-bit optimizer's, writes through pointers, which no version shows.
        torch.autograd.graph.increment_version(private.written_by_custom_operator(func, args, kwargs))
    for each in copies.values():
        each.write_back()

    def link(tensor: Any) -> Any:
        for each in copies.values() if isinstance(tensor, Tensor) else ():
            if tensor is each.whole:
                return each.shard
            if tensor._base is not None and any(tensor._base is one for one in (each.whole, each.whole._base)):
                return tensor if is_dtensor(tensor) else _as_view(tensor, each)
        return tensor

    return type(result)(map(link, result)) if type(result) in (list, tuple) else link(result)


def _as_shard(tensor: Tensor, shards: Sequence[Shard]) -> Shard | None:
    """A plain DTensor counts as a shard if it is spread as one of these, as restored optimizer state may be."""
    if isinstance(tensor, Shard):
        return tensor
    for shard in shards:
        if (local := shard._sharding.local_of(tensor)) is not None:
            return cast(Shard, shard.with_local(local))
    return None


def _joined(gathered: Tensor) -> Tensor:
    """Gathering leaves a parameter split along the axes of tensor parallelism."""
    if not is_dtensor(gathered):
        return gathered
    from accelerators.distributed.layout.pieces import whole_of  # It imports DTensor, which takes a second.

    # A copy, since DTensor returns a view that autograd would not let anyone change in place.
    return (gathered.full_tensor() if gathered.requires_grad else whole_of(gathered)).clone()


def reduce_stray_gradients(shard: Tensor) -> None:
    """A custom autograd function that is handed a shard returns this rank's whole gradient, which must be averaged."""
    sharding = cast(Sharding, sharding_of(shard))

    def hook(gradient: Tensor | None) -> Tensor | None:
        if gradient is None or isinstance(gradient, Shard):
            return None
        if (local := sharding.local_of(gradient)) is None:
            sharding.exchange.agreement.note("reduce", [sharding.name])
            local = sharding.exchange.start_reduce([sharding], [filtered(gradient)])()[0].to(gradient.dtype)
        return sharding.wrap(local)

    shard.register_hook(hook)

"""Making each module gather its parameters when it is called, whichever submodule or method a program enters by.

A call gathers the shards that it finds in the module at that moment, down to the next blocks. Nothing is fixed in
advance, so a program may freeze, add, merge or replace layers after `shard`.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn

from accelerators._compat import fsdp as private
from accelerators.distributed.fsdp.calls import Call, keep_changes
from accelerators.distributed.fsdp.exchange import Exchange, Sharding, sharding_of
from accelerators.distributed.fsdp.precision import ASSIGNED, Cast, Gathered
from accelerators.distributed.fsdp.tensor import Shard, reduce_stray_gradients
from accelerators.distributed.fsdp.units import saved_buffers
from accelerators.distributed.layout.dtensors import is_dtensor

_GATHERING, _WATCHED = "_accelerators_gathering", "_accelerators_watched"


def gather_on_call(
    model: nn.Module, blocks: Iterable[nn.Module], exchange: Exchange, autocast: torch.dtype | None
) -> None:
    blocks, passes = set(blocks), _Passes(exchange, autocast)
    for module in model.modules():
        has_state = any(True for _ in module.parameters()) or any(True for _ in module.buffers())
        if has_state and type(module).forward is not nn.Module.forward:
            vars(module)["forward"] = vars(module)[_GATHERING] = _Gathering(module, passes, module in blocks)
    for name, parameter in model.named_parameters():
        _prepare(name, parameter, exchange)


class _Contents(NamedTuple):
    modules: list[nn.Module]
    slots: list[tuple[nn.Module, str, Tensor]]
    shards: list[Tensor]
    dtypes: list[torch.dtype]


class _Passes:
    """What the modules of one model share. It prefetches by the order of the calls in the previous forward pass."""

    def __init__(self, exchange: Exchange, autocast: torch.dtype | None) -> None:
        self.exchange, self.autocast = exchange, autocast
        self._order: list[_Gathering] | None = None
        self._expected: Sequence[_Gathering] = ()
        self._ahead: Call | None = None
        self._finished: Call | None = None

    @contextmanager
    def outermost(self, gathering: _Gathering) -> Iterator[bool]:
        """Surround a call. Gives whether it is the outermost one."""
        if self._order is not None:
            yield False
            return
        exchange, repeated = self.exchange, private.backward_id() != -1
        if repeated:
            exchange.agreement.enter_backward()
        else:
            exchange.release()
        self._order, self._expected = [], () if repeated or not exchange.prefetches else gathering.previous_order
        try:
            with ExitStack() as stack:
                if self.autocast and not torch.is_autocast_enabled(exchange.device.device_type):
                    stack.enter_context(exchange.device.autocast(self.autocast))
                yield True
            if not repeated:
                gathering.previous_order = self._order
                exchange.agreement.equalize_buffers()
        finally:
            self._order, self._expected, self._finished = None, (), None
            self._take_prefetched([], [])

    def start(self, gathering: _Gathering, contents: _Contents, inputs: object) -> Call:
        order = cast("list[_Gathering]", self._order)
        call = self._take_prefetched(contents.shards, contents.dtypes) or Call(contents.shards, contents.dtypes, inputs)
        order.append(gathering)
        if len(order) < len(self._expected) and (ahead := self._expected[len(order)].contents()).shards:
            self._ahead = Call(ahead.shards, ahead.dtypes)
        return call

    def finish(self, call: Call, outputs: object) -> None:
        """The backward pass meets the calls in the reverse of the order in which they finish."""
        if call.watch(outputs, self._finished):
            self._finished = call

    def _take_prefetched(self, shards: list[Tensor], dtypes: list[torch.dtype]) -> Call | None:
        ahead, self._ahead = self._ahead, None
        if ahead is None or ahead.serves(shards, dtypes):
            return ahead
        ahead.release()
        return None


class _Gathering:
    """Stands in for a module's `forward`."""

    def __init__(self, module: nn.Module, passes: _Passes, is_block: bool) -> None:
        functools.update_wrapper(self, module.forward, updated=())  # transformers reads the signature.
        self._module, self._forward, self._passes, self._is_block = module, module.forward, passes, is_block
        self._covered = False
        """Whether a call that is under way has gathered this module's parameters."""
        self.previous_order: Sequence[_Gathering] = ()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._forward(*args, **kwargs) if self._covered else self._gather_and_call(args, kwargs)

    def contents(self) -> _Contents:
        modules, exchange = [self._module], self._passes.exchange
        seen, slots = {self._module}, []
        for module in modules:
            for name, parameter in module._parameters.items():
                if parameter is not None and _prepare(name, parameter, exchange):
                    slots.append((module, name, cast(Tensor, parameter)))
            for child in module._modules.values():
                inner = child is not None and vars(child).get(_GATHERING)
                if child is None or child in seen or (inner and (inner._is_block or inner._passes is not self._passes)):
                    continue
                seen.add(child)
                modules.append(child)
        shards = list({id(shard): shard for *_, shard in slots}.values())
        return _Contents(modules, slots, shards, [cast(Sharding, sharding_of(s)).dtype or s.dtype for s in shards])

    # torch.compile skips this frame and those of the two context managers, and compiles the module's own code.
    @functools.partial(torch.compiler.disable, recursive=False)
    def _gather_and_call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        outputs: list[Any] = []
        with _Untraced(self, (args, kwargs), outputs):
            outputs.append(self._forward(*args, **kwargs))
        return outputs.pop()

    @contextmanager
    def gathered(self, inputs: object, outputs: list[Any]) -> Iterator[None]:
        with ExitStack() as stack:
            if torch.is_inference_mode_enabled():  # Its tensors have no version, by which we see a write.
                stack.enter_context(torch.inference_mode(False))
                stack.enter_context(torch.no_grad())
            outermost = stack.enter_context(self._passes.outermost(self))
            contents = self.contents()
            # Also after an error, since that is how a checkpoint ends its second run early.
            stack.callback(self._note_buffers, contents.modules)
            stack.enter_context(_covering(contents.modules))
            if contents.shards:
                call = self._passes.start(self, contents, inputs)
                wholes = stack.enter_context(call.running(keep=outermost))
                stack.enter_context(_showing(contents, call, wholes, mixed=self._passes.autocast is not None))
            yield
            if contents.shards:
                self._passes.finish(call, outputs)

    def _note_buffers(self, modules: list[nn.Module]) -> None:
        for module in modules:
            if module.training and module._buffers:
                self._passes.exchange.agreement.note_buffers(saved_buffers(module).values())


class _Untraced:
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __init__(self, gathering: _Gathering, inputs: object, outputs: list[Any]) -> None:
        self._context = gathering.gathered(inputs, outputs)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __enter__(self) -> None:
        self._context.__enter__()

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __exit__(self, *error: Any) -> bool | None:
        return self._context.__exit__(*error)


@contextmanager
def _covering(modules: list[nn.Module]) -> Iterator[None]:
    covered = [each for module in modules if (each := vars(module).get(_GATHERING)) and not each._covered]
    try:
        for each in covered:
            each._covered = True
        yield
    finally:
        for each in covered:
            each._covered = False


@contextmanager
def _showing(contents: _Contents, call: Call, wholes: Sequence[Tensor], *, mixed: bool) -> Iterator[None]:
    """Put the gathered parameters in the place of the shards."""
    for shard, sharding, whole in zip(contents.shards, call.shardings, wholes, strict=True):
        if type(whole) is Tensor:
            whole.__class__ = Cast if sharding.dtype or mixed else Gathered
        vars(whole).update(_programs_attributes(shard))
    whole_of = {id(shard): whole for shard, whole in zip(contents.shards, wholes, strict=True)}
    versions = [whole._version for whole in wholes]
    try:
        for module, name, own in contents.slots:
            module._parameters[name] = whole_of[id(own)]  # type: ignore[assignment]
        yield
    finally:
        for module, name, own in contents.slots:
            module._parameters[name] = own  # type: ignore[assignment]
            if isinstance(module, nn.RNNBase):
                private.forget_flat_weights(module)
    for shard, whole in zip(contents.shards, wholes, strict=True):
        vars(shard).update(_programs_attributes(whole))
    if changed := [at for at, whole in enumerate(wholes) if whole._version != versions[at] or ASSIGNED in vars(whole)]:
        keep_changes([contents.shards[index] for index in changed], [wholes[index] for index in changed])


def _programs_attributes(parameter: Tensor) -> dict[str, Any]:
    return {name: value for name, value in vars(parameter).items() if not name.startswith("_")}


def _prepare(name: str, parameter: Tensor, exchange: Exchange) -> bool:
    """Bring a parameter that is new or newly thawed under the contract. Returns whether it is one to gather."""
    if (sharding := sharding_of(parameter)) is None:
        if isinstance(parameter, nn.Parameter) and not is_dtensor(parameter):
            exchange.agreement.adopt(name, parameter)
        return False
    with private.plain_functions():
        if parameter.requires_grad and parameter.itemsize < 4:
            vars(parameter)["_sharding"] = dataclasses.replace(sharding, dtype=sharding.dtype or parameter.dtype)
            parameter.data = sharding.wrap(cast(Tensor, sharding.local_of(parameter)).detach().float())
        if parameter.requires_grad and _WATCHED not in vars(parameter) and isinstance(parameter, Shard):
            vars(parameter)[_WATCHED] = True
            reduce_stray_gradients(parameter)
    return sharding.exchange is exchange

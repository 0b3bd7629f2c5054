"""`DeviceTrainer`, and `on_device`, which mixes it or `DeviceArguments` into another library's class."""

from __future__ import annotations

import dataclasses
import functools
import inspect
import re
import sys
import typing
from collections.abc import Callable
from typing import Any, TypeVar

from transformers import Trainer, TrainingArguments

from accelerators import ArgumentError, get_device
from accelerators.integrations._transformers.arguments import DeviceArguments
from accelerators.integrations._transformers.mixing import keep_above_base
from accelerators.integrations._transformers.overrides import Overrides, load_models_on_the_host, require_ours
from accelerators.integrations._transformers.plain import refuse_plain_trainers

T = TypeVar("T")


class DeviceTrainer(Overrides):
    """A `Trainer` on the device of its `DeviceArguments`. Without those, `device` names it."""

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        keep_above_base(cls, Overrides)
        if cls.__init__ is DeviceTrainer.__init__ and (theirs := _inits_after_ours(cls)[0]) is not Overrides.__init__:
            cls.__init__ = _with_signature_of(theirs, cls)  # type: ignore[method-assign]

    def __init__(self, *values: Any, **options: Any) -> None:
        inits = _inits_after_ours(type(self))
        device = None if "device" in inspect.signature(inits[0]).parameters else options.pop("device", None)
        given = next((each for each in (*values, *options.values()) if isinstance(each, TrainingArguments)), None)
        args = _arguments_for(type(self), given, device)
        if args is not given:
            values, options = _with_arguments(inits, values, options, args)
        if args is None:
            super().__init__(*values, **options)
            return
        # TRL warns if it gets options for loading a model that is loaded already.
        saved = {name: value for name, value in vars(args).items() if name == "model_init_kwargs"}
        if isinstance(values[0] if values else options.get("model"), str):
            load_models_on_the_host(args)
        try:
            super().__init__(*values, **options)
        finally:
            vars(args).update(saved)

    def evaluation_loop(self, *args: Any, **kwargs: Any) -> Any:
        if not getattr(self, "evaluator", None):  # As sentence-transformers has.
            return super().evaluation_loop(*args, **kwargs)
        try:
            return super().evaluation_loop(*args, **kwargs)
        finally:
            self.is_fsdp_enabled = False  # `Overrides` sets it for the rest of the other trainer's method.

    def get_train_dataloader(self) -> Any:
        if not self.args.auto_find_batch_size:
            self._train_batch_size = self.args.train_batch_size  # Older releases take the checkpoint's.
        return super().get_train_dataloader()


vars(DeviceTrainer.__init__)["__wrapped__"] = Trainer.__init__  # For its signature.
refuse_plain_trainers(Overrides)


def on_device(cls: type[T]) -> type[T]:
    """A subclass that runs on our device, and keeps the signature and the defaults of `cls`.

    Arguments also gain `device` and `shard`. The same class always gives the same result.

    Args:
        cls: `Trainer`, `TrainingArguments` or a subclass of either, such as TRL's `DPOTrainer` and `DPOConfig`.

    Raises:
        ArgumentError: It is neither.
    """
    if not isinstance(cls, type) or not issubclass(cls, Trainer | TrainingArguments):
        found = f"the class {cls.__name__}" if isinstance(cls, type) else f"an instance of {type(cls).__name__}"
        raise ArgumentError(
            f"on_device() takes a subclass of transformers' Trainer or TrainingArguments, but got {found}. "
            'Pass the class and call the result, as in on_device(DPOConfig)("output").'
        )
    return typing.cast("type[T]", _mixed(typing.cast(Any, cls)))


@functools.cache
def _mixed(cls: Any) -> Any:
    ours = DeviceTrainer if issubclass(cls, Trainer) else DeviceArguments
    if issubclass(cls, ours):
        return cls
    if issubclass(ours, cls):
        return ours
    members = {"__module__": on_device.__module__, "__doc__": cls.__doc__}
    if ours is DeviceArguments:
        members["__reduce_ex__"] = functools.partialmethod(_reduce, cls)
    return type(cls)(cls.__name__, (ours, cls), members)


def _reduce(args: Any, cls: type, protocol: Any) -> Any:
    """No module holds a class that `on_device` made, so a pickle names the class that it was made from."""
    if type(args) is not _mixed(cls):
        return object.__reduce_ex__(args, protocol)
    return _new_arguments, (cls,), object.__reduce_ex__(args, 2)[2]


def _new_arguments(cls: type) -> Any:
    return object.__new__(on_device(cls))


def _inits_after_ours(cls: type) -> list[Callable[..., None]]:
    parents = cls.__mro__[cls.__mro__.index(DeviceTrainer) + 1 : cls.__mro__.index(Overrides) + 1]
    return [vars(parent)["__init__"] for parent in parents if "__init__" in vars(parent)]


def _with_signature_of(theirs: Callable[..., None], cls: Any) -> Callable[..., None]:
    @functools.wraps(theirs)
    def init(self: Any, *values: Any, **options: Any) -> None:
        super(cls, self).__init__(*values, **options)

    return init


def _arguments_for(cls: type, given: Any, device: str | None) -> Any:
    """The arguments to pass on. Left without ours, the trainer would build plain ones, which choose another device."""
    taker = _taker_of_arguments(_inits_after_ours(cls))
    accepted = _annotated_classes(taker) if taker else []
    if given is None:
        return _mixed((*accepted, TrainingArguments)[0])("tmp_trainer", device=device) if taker else None
    require_ours(given)
    chosen = given._join()
    if device is not None and get_device(device) is not chosen:
        raise ArgumentError(
            f"The trainer's device is {device!r}, but its arguments are for {chosen.name}. "
            "Name the device in DeviceArguments."
        )
    if not accepted or isinstance(given, accepted[0]):
        return given
    if not any(isinstance(given, each) for each in accepted):
        name = accepted[0].__name__
        raise ArgumentError(f"{cls.__name__} needs {name}, not {type(given).__name__}. Build on_device({name}).")
    if TrainingArguments not in accepted:
        return given
    # The trainer would copy them into its own class.
    wanted = _mixed(accepted[0])
    names = {each.name for each in dataclasses.fields(wanted) if each.init} & vars(given).keys()
    copy = wanted(**{name: vars(given)[name] for name in names}, device=given._device_name)
    copy._compiler_was_named = given._compiler_was_named
    return copy


def _taker_of_arguments(inits: list[Callable[..., None]]) -> Callable[..., None] | None:
    """The first `__init__` with a parameter `args`, if those before it pass their keywords on."""
    for init in inits:
        parameters = inspect.signature(init).parameters
        if "args" in parameters and parameters["args"].kind is not inspect.Parameter.VAR_POSITIONAL:
            return init
        if not any(each.kind is each.VAR_KEYWORD for each in parameters.values()):
            break
    return None


def _annotated_classes(init: Callable[..., None]) -> list[Any]:
    hint = inspect.signature(init).parameters["args"].annotation
    if isinstance(hint, str):
        # Not evaluated, since some of its names may be imported only for type checkers.
        known = vars(sys.modules[inspect.unwrap(init).__module__])
        hints = [known.get(word) for word in re.findall(r"\w+", hint)]
    else:
        hints = [hint, *typing.get_args(hint)]
    return [each for each in hints if inspect.isclass(each) and TrainingArguments in getattr(each, "__mro__", ())]


def _with_arguments(
    inits: list[Callable[..., None]], values: tuple[Any, ...], options: dict[str, Any], args: Any
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The call with `args` in the place that the trainer's own signature has for it."""
    names = list(inspect.signature(_taker_of_arguments(inits) or inits[0]).parameters)[1:]
    found = (index for index, each in enumerate(values) if isinstance(each, TrainingArguments))
    index = next(found, names.index("args"))
    current = values[index] if index < len(values) else options.get("args")
    if not isinstance(current, TrainingArguments | None):
        return values, options  # The trainer means something else by that name.
    if index < len(values):
        return (*values[:index], args, *values[index + 1 :]), options
    return values, options | {"args": args}

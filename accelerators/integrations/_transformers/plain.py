"""Refusing a plain trainer in a process whose device or ranks it would not handle."""

from __future__ import annotations

import functools
from typing import Any

from transformers import Trainer

from accelerators import ArgumentError
from accelerators.integrations._huggingface import state


@functools.cache
def refuse_plain_trainers(ours: type[Trainer]) -> None:
    """From now on, check each trainer of another class. Its arguments cannot, since they never see the trainer."""
    stock = Trainer.create_accelerator_and_postprocess

    @functools.wraps(stock)
    def checked(trainer: Trainer) -> None:
        if not isinstance(trainer, ours):
            _check(trainer)
        stock(trainer)

    Trainer.create_accelerator_and_postprocess = checked  # type: ignore[method-assign, assignment]


def _check(trainer: Any) -> None:
    if not state.is_ours():
        return
    args, group = trainer.args, state.current_group()
    if state.is_filled_in():  # It would use our device and ranks, without their collectives, autocast or sharding.
        is_right = group.device.device_type == "cpu" and group.world_size == 1 and not getattr(args, "shard", False)
    else:  # It has plain arguments, into which TRL's trainers copy ours.
        is_right = args.use_cpu or (args.device.type, args.world_size) == (group.device.device_type, group.world_size)
    if not is_right:
        name = type(trainer).__name__
        remedy = "DeviceTrainer" if type(trainer) is Trainer else f"on_device({name})"
        raise ArgumentError(
            f"This process has started {group.device.name} on {group.world_size} rank(s), as DeviceArguments does, but "
            f"a plain {name} cannot use that device, or shard. Build {remedy} instead, with the same options."
        )

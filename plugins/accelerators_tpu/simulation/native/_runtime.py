"""torch-tpu's runtime: when it starts, and what it makes of the variables."""

from __future__ import annotations

import os

import torch

from accelerators.simulation.eager import EagerDevice
from accelerators_tpu.simulation._machines import MEMORY
from accelerators_tpu.simulation._slice import Member, join_slice

_ADDRESSES, _TOPOLOGY = "TORCH_TPU_SLICEBUILDER_ADDRESSES", "TORCH_TPU_TOPOLOGY"
_REQUIRED = ("RANK", "LOCAL_RANK", "MASTER_ADDR", "MASTER_PORT", _ADDRESSES, _TOPOLOGY)


class Runtime:
    """torch_tpu/pjrt/pjrt_state.cc. There is one attempt to start, whose failure is repeated ever after."""

    def __init__(self) -> None:
        self.member: Member | None = None
        self._failure: RuntimeError | None = None
        self._owner: int | None = None
        self.device = EagerDevice(
            "tpu", total_memory=MEMORY, on_first_use=self._start, indices=self._indices, refused=(torch.complex128,)
        )

    @property
    def in_bad_fork(self) -> bool:
        return self._owner not in (None, os.getpid())

    def _indices(self) -> tuple[int]:
        if self.in_bad_fork:  # torch_tpu/_internal/device/_device_module.py, _lazy_init
            raise RuntimeError("cannot access or re-initialize TPU in a forked subprocess")
        return (0,)  # torch_tpu/csrc/eager/tpu_hooks.cc

    def _start(self) -> None:
        if self._failure is None:
            try:
                self.member, self._owner = _join(dict(os.environ)), os.getpid()
            except RuntimeError as error:
                self._failure = error
        if self._failure:
            raise self._failure


def _join(env: dict[str, str]) -> Member:
    """torch_tpu/csrc/common/environment.cc, which overwrites libtpu's variables."""
    launched, mask = "WORLD_SIZE" in env, env.get("TPU_VISIBLE_DEVICES", "")
    if launched:
        env |= _slice_variables(env)
    # A list is discarded, not indexed into.
    env["TPU_VISIBLE_CHIPS"] = mask if mask.isdecimal() else env["LOCAL_RANK"] if launched else "0"
    member = join_slice(env)
    if (size := int(env.get("WORLD_SIZE", 1))) not in (1, member.processes):
        raise RuntimeError(f"Invalid world_size configuration: expected 1 or {member.processes}, but got {size}")
    return member


def _slice_variables(env: dict[str, str]) -> dict[str, str]:
    """torch_tpu/csrc/distributed/slicebuilder/discovery.cc"""
    if missing := [name for name in _REQUIRED if name not in env]:
        raise RuntimeError(f"missing required environment variables for distributed training: {', '.join(missing)}")
    addresses = env[_ADDRESSES].split(",")
    task = int(env["RANK"]) % len(addresses)
    if addresses[task].count(":") != 1:
        raise RuntimeError(f"Invalid address format in {_ADDRESSES} for current rank: {addresses[task]}")
    return {
        "CLOUD_TPU_TASK_ID": str(task),
        "TPU_PROCESS_BOUNDS": env[_TOPOLOGY],
        "TPU_CHIPS_PER_PROCESS_BOUNDS": "1,1,1",
        "TPU_PROCESS_ADDRESSES": env[_ADDRESSES],
        "TPU_PROCESS_PORT": addresses[task].partition(":")[2],
    }


runtime = Runtime()

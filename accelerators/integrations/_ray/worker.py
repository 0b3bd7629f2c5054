"""What `DeviceConfig` does on each Ray worker, and the check that each takes the device that Ray assigned."""

from __future__ import annotations

import logging
import os
import socket
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import cast

import ray.train
import ray.util

from accelerators import ArgumentError, PlacementError, Precompiles, Ranks, get_device
from accelerators.integrations._ray.functions import extend_ray
from accelerators.plugin_utils import normalize_name

_logger = logging.getLogger("ray.train")  # Its messages reach the driver.
_finished = False


@dataclass(frozen=True)
class Claim:
    """The hardware that a worker will take, and the hardware that Ray gave it."""

    ranks: Ranks
    device: str
    named: bool
    physical: str | None
    assigned: Mapping[str, Sequence[str]]


def find_store_address() -> tuple[str, int]:
    address = ray.util.get_node_ip_address()
    with socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET) as listener:
        listener.bind(("", 0))
        return address, listener.getsockname()[1]


def configure(address: str, port: int, name: str | None, precompile: bool) -> Claim:
    """Export the worker's ranks and choice, so that `get_device()` and `get_ranks()` give them to any later code."""
    context = ray.train.get_context()
    ranks = Ranks(
        rank=context.get_world_rank(),
        world_size=context.get_world_size(),
        local_rank=context.get_local_rank(),
        local_world_size=context.get_local_world_size(),
        node_rank=context.get_node_rank(),
        master_addr=address,
        master_port=port,
        launcher="env",
    )
    # A worker inherits the variables of whatever launcher started its node, and they describe another job.
    os.environ.update(ranks.to_env(), NODE_RANK=str(ranks.node_rank), ACCELERATORS_LAUNCHER=ranks.launcher)
    named = any(normalize_name(each) for each in (name, os.environ.get("ACCELERATORS_DEVICE")))
    device = get_device(name)
    os.environ["ACCELERATORS_DEVICE"] = device.name
    if precompile:
        if not isinstance(device, Precompiles):
            raise ArgumentError(
                f"precompile=True, but {device.name} has no precompilation step here, so this run would really train. "
                "Leave it out: the real run needs no preparation."
            )
        os.environ.update(device.extraction_env())

    assigned = {resource: ids for resource, ids in ray.get_runtime_context().get_accelerator_ids().items() if ids}
    if device.device_type == "cpu":
        return Claim(ranks, device.name, named, None, assigned)
    for resource, ids in assigned.items():
        if len(ids) > 1:
            raise PlacementError(
                f"Each worker has {len(ids)} of {resource}, but a rank drives one device. "
                f"Ask for resources_per_worker={{{resource!r}: 1}} and more workers."
            )
    return Claim(ranks, device.name, named, device.place(ranks).physical, assigned)


def check_claims(claims: Sequence[Claim], resources: Mapping[str, float]) -> None:
    """Refuse a job that would take hardware that Ray gave to another, or leave its own idle."""
    # By node, because Ray may show each worker the devices of all its neighbours in the job.
    granted: defaultdict[int | None, set[str]] = defaultdict(set)
    for claim in claims:
        granted[claim.ranks.node_rank].update(*claim.assigned.values())
    for claim in claims:
        given = f"Ray gave worker {claim.ranks.rank} {dict(claim.assigned)}"
        if claim.assigned and claim.device == "cpu" and not claim.named:
            raise PlacementError(
                f"{given}, but only the CPU is usable there. Run `accelerators doctor` on that node, "
                'or pass DeviceConfig(device="cpu").'
            )
        if claim.assigned and claim.physical is not None and claim.physical not in granted[claim.ranks.node_rank]:
            raise PlacementError(
                f"{given}, but it would take {claim.device} device {claim.physical}, which may be another job's. "
                f"Ask for the resource that stands for {claim.device}, and unset any RAY_EXPERIMENTAL_NOSET_ variable."
            )
    unreserved = not any(amount for resource, amount in resources.items() if resource not in ("CPU", "memory"))
    if unreserved and claims[0].physical is not None:
        _logger.warning(
            f"The workers run on {claims[0].device} but asked Ray for no such hardware, so another job can be given "
            "the same devices. Ask for one in ScalingConfig(resources_per_worker=...)."
        )


def start_group(timeout: float) -> None:
    extend_ray(get_device().init_process_group(timeout=timeout))


@contextmanager
def training() -> Iterator[None]:
    """Surrounds the user's loop: binds the thread that runs it to the device, and closes the group afterwards."""
    global _finished
    with get_device().init_process_group():
        yield
    _finished = True


def has_finished() -> bool:
    return _finished


def compile_once_per_node() -> None:
    if os.environ["LOCAL_RANK"] == "0":
        cast(Precompiles, get_device()).compile_graphs()

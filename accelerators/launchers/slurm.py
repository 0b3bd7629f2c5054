"""Slurm's srun. A batch script or an allocation's shell is one process, whatever SLURM_NTASKS says."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

from accelerators._interfaces.launcher import Launcher
from accelerators._utils.parsing import whole_number
from accelerators.host import Host
from accelerators.launchers._hostlist import node_names, task_counts
from accelerators.launchers._process_tree import ancestor_arguments
from accelerators.launchers._variables import (
    derived_port,
    first_set,
    hosts_in,
    is_positive,
    is_set,
    number,
    quote,
    read_ranks,
    refusal,
    text,
)
from accelerators.protocol import Ranks

T = TypeVar("T")

_LAST_NORMAL_STEP = 0xFFFFFFF0
_MOST_COMPONENTS = 128


class Slurm(Launcher):
    name = "slurm"
    priority = 30

    def detect(self, host: Host) -> bool:
        if is_positive(host, "SLURM_PROCID"):
            return True
        in_step = is_set(host, "SLURM_STEP_NUM_TASKS") or is_set(host, "SLURM_STEP_ID", "SLURM_PROCID")
        return in_step and not _in_special_step(host)

    def ranks(self, host: Host) -> Ranks:
        if not self.detect(host):
            raise refusal("The slurm launcher needs SLURM_PROCID and SLURM_STEP_NUM_TASKS from an srun of this job.")
        ranks = read_ranks(
            host,
            self.name,
            rank="SLURM_PROCID",
            # Containers are often handed the job's variables alone.
            world_size=first_set(host, "SLURM_STEP_NUM_TASKS", "SLURM_NTASKS"),
            local_rank="SLURM_LOCALID",
            local_world_size=_local_size(host),
            node_rank="SLURM_NODEID",
            address=None if is_set(host, "MASTER_ADDR") else _first_node(host),
            port=derived_port(text(host, "SLURM_JOB_ID"), whole_number(text(host, "SLURM_STEP_ID") or "") or 0),
        )
        # Not a world of one, since `srun -n8 --pty python train.py` does start eight ranks.
        if is_set(host, "SLURM_PTY_PORT") and ranks.rank == 0 and ranks.world_size > 1:
            warnings.warn(
                f"This is task 0 of {ranks.world_size} under `srun --pty`. If that is a shell, the other tasks do "
                "not run this script, and it will wait for them. Set ACCELERATORS_LAUNCHER=none to run it alone.",
                stacklevel=1,
            )
        return ranks

    def job_id(self, host: Host) -> str | None:
        if not is_set(host, "SLURM_JOB_ID", "SLURM_STEP_ID"):
            return None
        return f"{text(host, 'SLURM_JOB_ID')}.{text(host, 'SLURM_STEP_ID')}"


def _in_special_step(host: Host) -> bool:
    """Whether this is salloc's interactive shell or a batch script."""
    step = text(host, "SLURM_STEP_ID") or ""
    if step.startswith("-") or (whole_number(step) or 0) > _LAST_NORMAL_STEP:
        return True
    # A job submitted from inside a step inherits that step's variables. Only slurmstepd's title shows that.
    return text(host, "ENVIRONMENT") == "BATCH" and any(
        word.endswith(".batch]") for word in ancestor_arguments(host, "slurmstepd")
    )


def _local_size(host: Host) -> int | None:
    # A heterogeneous step sorts its counts by node name, so that the node id does not index them.
    if is_set(host, "SLURM_HET_SIZE") or not is_set(host, "SLURM_STEP_TASKS_PER_NODE"):
        local_tasks = text(host, "SLURM_GTIDS")
        return local_tasks.count(",") + 1 if local_tasks else None
    counts = _parsed(host, "SLURM_STEP_TASKS_PER_NODE", task_counts)
    node, tasks = number(host, "SLURM_NODEID"), number(host, "SLURM_STEP_NUM_TASKS")
    if (node or 0) >= len(counts) or tasks not in (None, sum(counts)):
        found = quote(host, "SLURM_STEP_TASKS_PER_NODE", "SLURM_STEP_NUM_TASKS", "SLURM_NODEID")
        raise refusal(f"Slurm's variables contradict each other: {found}.")
    if node is None:
        return counts[0] if len(set(counts)) == 1 else None
    return counts[node]


def _first_node(host: Host) -> str | None:
    """The node of rank 0. The job's own list will not do: its first node may run no task of this step."""
    nodes = _parsed(host, "SLURM_STEP_NODELIST", node_names)
    if len(nodes) > 1 and (text(host, "SLURM_DISTRIBUTION") or "").startswith("arbitrary"):
        return _first_listed_node(host, nodes)
    if not is_set(host, "SLURM_HET_SIZE"):
        return next(iter(nodes), None)
    # The list is sorted by name, while ranks follow the order of the components.
    for component in range(min(number(host, "SLURM_HET_SIZE") or 0, _MOST_COMPONENTS)):
        members = set(_parsed(host, f"SLURM_JOB_NODELIST_HET_GROUP_{component}", node_names))
        if not members:
            break
        if first := next((node for node in nodes if node in members), None):
            return first
    return None


def _first_listed_node(host: Host, nodes: list[str]) -> str | None:
    """With `--distribution=arbitrary`, ranks follow the user's list, and the step's own list is sorted by name."""
    listed = text(host, "SLURM_ARBITRARY_NODELIST") or ",".join(hosts_in(host, "SLURM_HOSTFILE")[:1])
    with suppress(ValueError):
        # An entry may repeat its node, as in n2*4.
        if (first := node_names(listed)[0].partition("*")[0]) in nodes:
            return first
    return None


def _parsed(host: Host, name: str, parse: Callable[[str], list[T]]) -> list[T]:
    value = text(host, name)
    try:
        return parse(value) if value else []
    except ValueError as error:
        raise refusal(f"{quote(host, name)} is malformed: {error}.") from None

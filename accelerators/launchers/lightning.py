"""Lightning's own spawning, which exports no RANK."""

from __future__ import annotations

from accelerators._utils.parsing import whole_number
from accelerators.host import Host
from accelerators.launchers._nesting import AmbiguousLauncher
from accelerators.launchers._variables import (
    derived_port,
    is_positive,
    is_set,
    number,
    quote,
    read_ranks,
    refusal,
    text,
)
from accelerators.protocol import Ranks

_VARIABLES = ("NODE_RANK", "LOCAL_RANK", "WORLD_SIZE")


class Lightning(AmbiguousLauncher):
    name = "lightning"
    priority = 70

    def detect(self, host: Host) -> bool:
        if not is_set(host, *_VARIABLES):
            return False
        if not is_set(host, "RANK"):
            return True
        # In a Kubeflow pod, RANK is the pod's index and stays so in every process that Lightning starts.
        in_pod = is_set(host, "PET_NNODES") or is_positive(host, "LOCAL_RANK")
        return in_pod and text(host, "RANK") == text(host, "NODE_RANK") and not is_set(host, "RAY_RAYLET_PID")

    def claimed_size(self, host: Host) -> int | None:
        return number(host, "WORLD_SIZE")

    def ranks(self, host: Host) -> Ranks:
        node, local_rank, world_size = (number(host, name) for name in _VARIABLES)
        if node is None or local_rank is None or world_size is None:
            raise refusal(f"The lightning launcher needs {', '.join(_VARIABLES)}, not all of which are set.")
        per_node = number(host, "LOCAL_WORLD_SIZE")
        pods = whole_number(text(host, "PET_NNODES") or "")
        if per_node is None and pods and world_size % pods == 0:
            per_node = world_size // pods
        if per_node is None and node > 0:
            raise refusal(
                f"Lightning gives {quote(host, *_VARIABLES)}, from which the rank does not follow. "
                "LOCAL_WORLD_SIZE must say how many processes each node runs."
            )
        return read_ranks(
            host,
            self.name,
            rank=node * (per_node or 0) + local_rank,
            world_size="WORLD_SIZE",
            local_rank="LOCAL_RANK",
            local_world_size="LOCAL_WORLD_SIZE" if is_set(host, "LOCAL_WORLD_SIZE") else per_node,
            node_rank="NODE_RANK",
            port=derived_port(None),
        )

"""Exclusive claims on simulated cards, among the processes of one job."""

from __future__ import annotations

import errno
import os
import sys
from contextlib import suppress
from typing import TYPE_CHECKING

from accelerators.errors import LauncherError
from accelerators.launchers._detect import get_ranks

if TYPE_CHECKING:
    import socket

_held: dict[str, socket.socket] = {}


def claim(card: str) -> bool:
    """Take a card until this process ends. False if another process of the same job and node holds it.

    Each job has a simulated machine to itself, so jobs that run at once do not compete. Only Linux enforces claims.
    """
    import hashlib
    import socket

    if card in _held or sys.platform != "linux":
        return True
    # The kernel frees an abstract address however its process ends, and no file backs it.
    address = "\0accelerators-" + hashlib.sha256(repr((_machine(), card)).encode()).hexdigest()
    holder = socket.socket(socket.AF_UNIX)
    try:
        holder.bind(address)
    except OSError as error:
        holder.close()
        if error.errno != errno.EADDRINUSE:
            raise
        return False
    _held[card] = holder
    return True


def _machine() -> str:
    """A name that the ranks on one node of a job share, and no other running job has."""
    with suppress(LauncherError):
        ranks = get_ranks()
        if ranks.world_size > 1 and ranks.master_port:
            return f"port {ranks.master_port}, node {ranks.node_rank or 0}"
        if ranks.world_size > 1:
            return f"children of {os.getppid()}"
    # Ranks that were passed to init_process_group() show only in what it exported.
    if os.environ.get("WORLD_SIZE", "1") != "1" and "MASTER_PORT" in os.environ:
        return f"port {os.environ['MASTER_PORT']}, node {os.environ.get('GROUP_RANK', 0)}"
    return f"process {os.getpid()}"

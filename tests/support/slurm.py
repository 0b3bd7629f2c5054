"""A real Slurm cluster with 8 CPUs on each node, which talks over loopback. Several can run at once."""

import contextlib
import os
import socket
import tempfile
import time
from pathlib import Path

import pytest

from support.processes import Process, free_port, require_programs, require_root, run

_CONFIGURATION = """\
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={controller_port}
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
SlurmUser=root
AuthInfo=socket={folder}/munge.sock
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SchedulerParameters=batch_sched_delay=0,sched_min_interval=0
SlurmdParameters=config_overrides
MessageTimeout=60
ReturnToService=2
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool-%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd-%n.pid
{nodes}
PartitionName=main Nodes=ALL Default=YES State=UP
"""


@contextlib.contextmanager
def slurm_cluster(nodes=1):
    """Yields the variables that srun, sbatch and the rest need: `run(["srun", "-n2", ...], env=variables)`.

    Every node is a daemon on this machine. Only the first has a name that resolves, which is where the rendezvous is.
    """
    host = socket.gethostname().partition(".")[0]
    names = [host, *(f"{host}-more{index}" for index in range(1, nodes))]
    require_programs("munged", "slurmctld", "slurmd", "srun", "sbatch", "sinfo", "squeue", "scancel")
    require_root()
    # Not pytest's tmp_path: the path of a socket must be short.
    with tempfile.TemporaryDirectory(prefix="slurm-") as name, contextlib.ExitStack() as cleanup:
        folder = Path(name)
        env = {"SLURM_CONF": str(_configure(folder, names))}
        daemons = []

        def start(*command):
            daemons.append(Process(command, env))
            cleanup.callback(daemons[-1].kill)

        def crashed():
            return any(daemon.popen.poll() is not None for daemon in daemons)

        def await_start(ready):
            if not _eventually(lambda: crashed() or ready()) or crashed():
                for daemon in daemons:
                    daemon.kill()
                pytest.fail("Slurm did not start:\n" + "\n".join(daemon.wait().stderr for daemon in daemons))

        files = (f"--{kind}-file={folder}/munge.{kind}" for kind in ("key", "pid", "seed"))
        start("munged", "--foreground", "--force", f"--socket={folder}/munge.sock", *files)
        await_start((folder / "munge.sock").exists)
        start("slurmctld", "-D")
        await_start((folder / "state" / "clustername").exists)
        for node in names:
            start("slurmd", "-D", "-N", node)
        await_start(lambda: run(["sinfo", "-h", "-o", "%t"], env=env).stdout.strip() == "idle")
        cleanup.callback(_cancel_jobs, env)
        yield env


def _configure(folder, names):
    folder.chmod(0o755)
    (folder / "state").mkdir()
    for node in names:
        (folder / f"spool-{node}").mkdir()
    (folder / "munge.key").touch(0o600)
    (folder / "munge.key").write_bytes(os.urandom(1024))
    (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
    path = folder / "slurm.conf"
    nodes = "\n".join(f"NodeName={node} NodeAddr=127.0.0.1 Port={free_port()} CPUs=8" for node in names)
    path.write_text(_CONFIGURATION.format(host=names[0], folder=folder, controller_port=free_port(), nodes=nodes))
    return path


def _cancel_jobs(env):
    """A job's processes are in sessions of their own, and would outlive the daemons."""
    run(["scancel", "--partition=main"], env=env)
    _eventually(lambda: not run(["squeue", "-h"], env=env).stdout.strip())


def _eventually(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.1)
    return True

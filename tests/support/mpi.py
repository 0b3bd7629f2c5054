"""Command prefixes for the real MPI launchers: `[*OPENMPI, "-n", 2, *command]`."""

# Open MPI talks over loopback alone. With more ranks than cores it would otherwise bind them all to the same ones.
OPENMPI = [
    "mpirun.openmpi",
    "--allow-run-as-root",
    "--oversubscribe",
    *("--bind-to", "none"),
    *("--mca", "oob_tcp_if_include", "lo"),
]
HYDRA = ["mpiexec.hydra", "-localhost", "127.0.0.1"]

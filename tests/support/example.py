"""Making plugins look installed to a child process."""

import atexit
import functools
import os
import shutil
import tempfile
import textwrap
from pathlib import Path

from support.processes import REPOSITORY

EXAMPLE = REPOSITORY / "plugins" / "example"


def declare(folder, distribution, **entry_points):
    """Write the metadata by which Python finds a distribution's entry points."""
    metadata = Path(folder, f"{distribution.replace('-', '_')}-1.0.dist-info")
    metadata.mkdir(parents=True)
    (metadata / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {distribution}\nVersion: 1.0\n")
    lines = "".join(f"{name} = {module}\n" for name, module in entry_points.items())
    (metadata / "entry_points.txt").write_text(f"[accelerators]\n{lines}")


def path_env(*folders):
    return {"PYTHONPATH": os.pathsep.join(filter(None, [*map(str, folders), os.environ.get("PYTHONPATH")]))}


def plugins_env(folder, **sources):
    """The variables under which each source is an installed plugin, from a distribution named `NAME-dist`."""
    for name, source in sources.items():
        declare(folder, f"{name}-dist", **{name: f"plugin_{name}"})
        Path(folder, f"plugin_{name}.py").write_text(textwrap.dedent(source))
    return path_env(folder)


@functools.cache
def example_env():
    """The variables under which the example plugin is installed and chosen."""
    folder = tempfile.mkdtemp(prefix="example-plugin-")
    atexit.register(shutil.rmtree, folder)
    declare(folder, "accelerators-example", example="accelerators_example")
    return path_env(folder, EXAMPLE / "src") | {"ACCELERATORS_DEVICE": "example"}

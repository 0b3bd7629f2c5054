"""Installing as a user would, into a folder of its own. Nothing is fetched."""

import json
import shutil
import sys

import pytest

from support.example import EXAMPLE, path_env
from support.processes import CLI, REPOSITORY, lacking, require_programs, run, run_python


def install(requirement, folder):
    options = ["--quiet", "--no-index", "--no-deps", "--no-build-isolation", "--target", folder]
    run([sys.executable, "-m", "pip", "install", *options, requirement]).check()
    return path_env(folder)


def test_from_a_git_url(tmp_path):
    require_programs("git")
    if not (REPOSITORY / ".git").exists():
        lacking("needs a git checkout")
    env = install(f"git+{REPOSITORY.as_uri()}", tmp_path)
    assert run_python("import accelerators; print(accelerators.__file__)", env=env).stdout.startswith(str(tmp_path))
    for package in ("accelerators", "accelerators_neuron", "accelerators_hpu", "accelerators_tpu"):
        assert (tmp_path / package / "py.typed").exists()
    report = run([tmp_path / "bin" / "accelerators", "check", "--nproc", 2, "--json"], env=env).json()
    assert (report["ok"], report["backend"], report["world_size"]) == (True, "gloo", 2)


@pytest.mark.skipif(sys.platform != "linux", reason="the example device reads sysfs")
def test_the_example_plugin_builds_installs_and_is_selected_only_by_name(tmp_path):
    env = install(shutil.copytree(EXAMPLE, tmp_path / "source"), tmp_path / "installed")
    for options, selected in (([], "cpu"), (["--device", "example"], "example")):
        assert json.loads(run([*CLI, "doctor", "--json", *options], env=env).check().stdout)["selected"] == selected

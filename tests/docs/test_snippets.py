"""Every snippet of the README and the manual runs. docs/contributing.md gives the conventions."""

import contextlib
import os
import re
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import pytest

from support.example import path_env
from support.processes import REPOSITORY, run
from support.ray import offline_env
from support.slurm import slurm_cluster

PAGES = [REPOSITORY / "README.md", *sorted((REPOSITORY / "docs").rglob("*.md"))]
# These start a cluster or import a framework on each rank, and tests/integrations runs their adapters in CI.
ON_DEMAND = ("ray", "fabric", "accelerate")
FENCE = re.compile(r'^(?:<!-- (\w+) -->\n)?```(\w*)(?: title="(.+?)")?\n(.*?)^```$', re.MULTILINE | re.DOTALL)


@dataclass
class Block:
    needs: str
    language: str
    title: str
    text: str

    @property
    def runs(self):
        return not self.title and self.language != "text" and self.needs != "ci"


def blocks(page):
    return [Block(*parts) for parts in FENCE.findall(page.read_text())]


def cases():
    for page in PAGES:
        for xla in sorted({block.needs == "xla" for block in blocks(page) if block.runs}):
            name = page.relative_to(REPOSITORY).as_posix() + " on xla" * xla
            yield pytest.param(
                page, xla, id=name, marks=[pytest.mark.xla] * xla + [pytest.mark.full] * (page.stem in ON_DEMAND)
            )


@pytest.mark.quick
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_no_block_escapes(page):
    found = blocks(page)
    assert 2 * len(found) == len(re.findall(r"^\s*```", page.read_text(), re.MULTILINE))
    assert all(block.language in ("python", "bash") for block in found if block.runs)
    assert all(block.needs in ("", "xla", "slurm", "ci") for block in found)
    assert not found or not found[-1].title, "a file that nothing uses"
    for block in found:
        if block.language == "python":
            compile(block.text, page.name, "exec")


@pytest.mark.parametrize(("page", "xla"), list(cases()))
def test_the_page_runs(page, xla, tmp_path):
    # A short path, since Ray's sockets are below it.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as home:
        env = offline_env(home) | {"RAY_TMPDIR": home, "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
        # pip installs beside the environment, and fetches nothing. Its "no" options read 0 as on.
        env |= path_env(f"{home}/site") | {"PIP_TARGET": f"{home}/site", "PIP_NO_INDEX": 1, "PIP_NO_BUILD_ISOLATION": 0}
        for block in blocks(page):
            if block.title:
                (tmp_path / block.title).write_text(block.text)
            elif block.runs and (block.needs == "xla") == xla:
                interpreter = [sys.executable, "-c"] if block.language == "python" else ["bash", "-euc"]
                with slurm_cluster() if block.needs == "slurm" else contextlib.nullcontext({}) as cluster:
                    run([*interpreter, block.text], env=env | cluster, cwd=tmp_path).check()

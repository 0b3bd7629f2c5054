"""Every check of the project. `nox` runs those that CI runs, and `nox -l` lists all."""

from __future__ import annotations

import os
import platform
import shutil
import sys

import nox

nox.options.default_venv_backend = "venv"

PROJECT = nox.project.load_toml("pyproject.toml")
OFFLINE = "tests/support/offline"
TORCH = "torch==2.13.0"
XLA = ("torch==2.9.0", "torch-xla==2.9.0")
NEWEST_PYTHON = next((f"3.{minor}" for minor in range(20, 9, -1) if shutil.which(f"python3.{minor}")), None)
# The parts of the suite that need no simulator, framework or cluster.
CORE_TESTS = (
    "tests/core",
    "tests/group",
    "tests/cli",
    "tests/builtin",
    "-m",
    "not xla and not frameworks and not presets",
)
FETCH_MODEL = (
    "from huggingface_hub import snapshot_download;"
    "snapshot_download('distilbert/distilgpt2', allow_patterns=['config.json', 'generation_config.json', "
    "'model.safetensors', 'tokenizer*.json', 'vocab.json', 'merges.txt'])"
)


@nox.session
def lint(session: nox.Session) -> None:
    """ruff and the import layers."""
    install(session, "lint", torch=())
    session.run("ruff", "check")
    session.run("ruff", "format", "--check")
    session.run("lint-imports", "--no-cache", env={"PYTHONPATH": os.pathsep.join([".", "plugins"])})


@nox.session
def docs(session: nox.Session) -> None:
    """Build the manual into site/, strictly."""
    install(session, "docs", torch=())
    session.run("mkdocs", "build", "--strict")


@nox.session
def types(session: nox.Session) -> None:
    """Strict mypy on the source."""
    install(session, "types", "frameworks")
    session.run("mypy")


@nox.session
def tests(session: nox.Session) -> None:
    """Every test that needs no torch_xla, against the built wheel."""
    install(session, "test", "frameworks")
    fetch_model(session)
    run_pytest(session, "-m", "not xla")


@nox.session
def xla(session: nox.Session) -> None:
    """The tests that run on the real torch_xla, which needs an older torch."""
    if (sys.platform, platform.machine()) != ("linux", "x86_64") or sys.version_info >= (3, 14):
        (session.error if os.environ.get("CI") else session.skip)(
            "torch-xla needs x86-64 Linux and Python 3.10 to 3.13"
        )
    install(session, "test", "frameworks", torch=XLA)
    fetch_model(session)
    run_pytest(session, "-m", "xla")


@nox.session(default=False, python="3.10")
def oldest(session: nox.Session) -> None:
    """The core tests on Python 3.10 with torch 2.5."""
    install(session, "test", torch=("torch==2.5.*",))
    run_pytest(session, *CORE_TESTS)


@nox.session(default=False, python=NEWEST_PYTHON)
def newest(session: nox.Session) -> None:
    """The core tests on the newest Python on PATH, with the newest torch."""
    install(session, "test", torch=("torch",))
    run_pytest(session, *CORE_TESTS)


@nox.session(default=False)
def bench(session: nox.Session) -> None:
    """The benchmarks, each beside its target."""
    install(session, "frameworks")
    session.run(OFFLINE, "python", "-m", "benchmarks", *session.posargs, external=True)


def install(session: nox.Session, *groups: str, torch: tuple[str, ...] = (TORCH,)) -> None:
    """Install those dependency groups, and the project from a wheel."""
    session.env["PYTHONDONTWRITEBYTECODE"] = (
        None  # Without byte code, each import of torch takes several times as long.
    )
    # pip for the usual torch, because it reads pip.conf, where people point to their CPU build. uv is faster.
    session.install("--quiet", "--no-compile", "uv", *[TORCH] * (TORCH in torch))
    session.run_install(
        "uv", "pip", "install", "--quiet", "pluggy", *torch, *nox.project.dependency_groups(PROJECT, *groups)
    )
    # Not create_tmp(), which points TMPDIR into the environment, where Ray refuses to work.
    folder = session.cache_dir / session.name
    session.run("uv", "build", "--quiet", "--wheel", "--clear", "--out-dir", folder)
    session.run("uv", "pip", "install", "--quiet", "--no-deps", "--reinstall", *folder.glob("*.whl"))


def fetch_model(session: nox.Session) -> None:
    """Now, because the tests run without a network. If this fails they skip, or fail in CI."""
    session.run("python", "-c", FETCH_MODEL, success_codes=[0, 1], silent=True)


def run_pytest(session: nox.Session, *selection: str) -> None:
    workers = ("-n", str(min(os.cpu_count() or 1, 8)), "--dist", "loadgroup", "--no-loadscope-reorder")
    session.run(OFFLINE, "pytest", *workers, "--durations=15", *selection, *session.posargs, external=True)

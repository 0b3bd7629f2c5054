"""Every check of the project. `nox` runs those that CI runs, and `nox -l` lists all.

Sessions share the environments under .nox/ and one wheel, because installing torch takes longer than most of them.
"""

from __future__ import annotations

import os
import platform
import shutil
import subprocess
import sys
import threading
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import nox

nox.options.default_venv_backend = "none"

PROJECT = nox.project.load_toml("pyproject.toml")
HOME = Path(".nox").resolve()
OFFLINE = "tests/support/offline"
TORCH = "torch==2.13.0"
NEWEST_PYTHON = next((f"3.{minor}" for minor in range(20, 9, -1) if shutil.which(f"python3.{minor}")), sys.executable)
HAS_XLA = (sys.platform, platform.machine()) == ("linux", "x86_64") and sys.version_info < (3, 14)
# The parts of the suite that need no simulator, framework or cluster.
CORE_TESTS = ("tests/core", "tests/group", "tests/cli", "tests/builtin", "-m", "not (xla or frameworks or presets)")
EAGER_PRESETS = ("gaudi2-lazy", "gaudi3-eager", "trn2-native", "tpu-v6e-native")
XLA_PRESETS = ("trn1-xla", "tpu-v4-xla")
ADAPTER_TESTS = "tests/integrations"
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
FETCH_MODEL = f"""
from huggingface_hub import snapshot_download
snapshot_download({MODEL!r}, allow_patterns=["*.json", "*.txt", "*.safetensors"], ignore_patterns="*/*")
"""
IMPORT_FRAMEWORKS = "import torch._dynamo, transformers.trainer, lightning"
# torch_xla needs the shared libpython. conda's Python and uv's do not load it, so it goes where torch_xla looks.
LINK_LIBPYTHON = """
import pathlib, sysconfig
name = f"libpython{sysconfig.get_python_version()}.so.1.0"
link = pathlib.Path(sysconfig.get_path("platlib"), "torch_xla", "lib", name)
link.parent.mkdir(exist_ok=True)
link.unlink(missing_ok=True)
link.symlink_to(pathlib.Path(sysconfig.get_config_var("LIBDIR"), name))
"""


@dataclass(frozen=True)
class Environment:
    """A virtual environment under .nox/. Delete its folder to start afresh."""

    name: str
    torch: tuple[str, ...] = ()
    python: str = sys.executable
    groups: tuple[str, ...] = ("types", "test", "frameworks")
    """The dependency groups with which it runs the framework tests."""

    def program(self, name: str) -> Path:
        return HOME / self.name / "bin" / name

    @property
    def variables(self) -> dict[str, str]:
        return {
            "VIRTUAL_ENV": str(HOME / self.name),
            "PATH": os.pathsep.join([str(self.program("")), os.environ["PATH"]]),
            "PYTHONDONTWRITEBYTECODE": "",  # Without byte code, each import of torch takes several times as long.
        }

    def call(self, *command: str | Path, check: bool = True, **variables: str) -> None:
        """Run a step of the installation, in any thread."""
        subprocess.run(command, env=os.environ | self.variables | variables, check=check)


USUAL = Environment("usual", (TORCH,))
XLA = Environment("with-xla", ("torch==2.9.0", "torch-xla==2.9.0"))
# The oldest frameworks: beside torch_xla, as in a Neuron image, and beside a torch that can run the eager presets.
FLOOR = Environment("floor", XLA.torch, "3.10", ("test", "oldest-frameworks"))
EAGER_FLOOR = Environment("eager-floor", USUAL.torch, groups=FLOOR.groups)
TOOLS = Environment("tools")

_done: set[object] = set()
_locks: dict[object, threading.Lock] = {}


@nox.session
def prepare(session: nox.Session) -> None:
    """Start installing the test environments, so that the sessions before the tests overlap with that."""
    for environment in (USUAL, XLA, FLOOR) if HAS_XLA else (USUAL,):
        threading.Thread(target=once, args=(prepare_tests, environment)).start()


@nox.session
def lint(session: nox.Session) -> None:
    """ruff and the import layers."""
    enter(session, TOOLS, "lint", "docs")
    run(session, "ruff", "check")
    run(session, "ruff", "format", "--check")
    session.env["PYTHONPATH"] = os.pathsep.join([".", "plugins"])
    run(session, "lint-imports", "--no-cache")


@nox.session
def docs(session: nox.Session) -> None:
    """Build the manual into site/, strictly."""
    enter(session, TOOLS, "lint", "docs")
    run(session, "mkdocs", "build", "--strict")


@nox.session
def types(session: nox.Session) -> None:
    """Strict mypy on the source, and on the engine that the manual shows to framework authors."""
    enter(session, USUAL, *USUAL.groups)
    run(session, "mypy")
    page = Path("docs/frameworks/authors.md").read_text()
    engine = Path(session.create_tmp(), "engine.py")
    engine.write_text(page.split('title="engine.py"\n')[1].split("```")[0])
    run(session, "mypy", str(engine))


@nox.session
def tests(session: nox.Session) -> None:
    """CI's tests that need no torch_xla."""
    run_tests(session, USUAL)


@nox.session
def xla(session: nox.Session) -> None:
    """CI's tests that run on the real torch_xla, which needs an older torch."""
    run_tests(session, XLA)


@nox.session
def floor(session: nox.Session) -> None:
    """The adapters with the oldest frameworks that they support, on Python 3.10 if it can be had."""
    enter_for_tests(session, FLOOR)
    run(session, "python", "--version")
    run_pytest(session, "-m", "floor", ADAPTER_TESTS)


@nox.session(default=False)
def eager_floor(session: nox.Session) -> None:
    """The adapters with the oldest frameworks, on the eager presets."""
    enter_for_tests(session, EAGER_FLOOR)
    run_pytest(session, "-m", "floor and not xla", "--full", ADAPTER_TESTS)


@nox.session(default=False)
def newest_frameworks(session: nox.Session) -> None:
    """The adapters with the newest release of every framework."""
    environment = Environment("newest-frameworks", USUAL.torch, groups=("test",))
    once(install, environment, *environment.groups)
    names = [each.split("==")[0] for each in nox.project.dependency_groups(PROJECT, "frameworks")]
    upgrades = [f"--upgrade-package={name.split('[')[0]}" for name in names]
    environment.call("uv", "pip", "install", TORCH, *names, *upgrades)
    run_tests(session, environment, ADAPTER_TESTS)


@nox.session(default=False)
def accelerate_scripts(session: nox.Session) -> None:
    """The test scripts that Accelerate ships, through our adapter and beside stock Accelerate."""
    run_tests(session, USUAL, "--full", f"{ADAPTER_TESTS}/test_accelerate_scripts.py")


@nox.session(default=False)
def quick(session: nox.Session) -> None:
    """A few tests of every area, in under two minutes."""
    enter(session, USUAL, "test")
    run_pytest(session, "-m", "quick")


@nox.session(default=False)
@nox.parametrize("environment", [USUAL, XLA], ids=["usual", "xla"])
def full(session: nox.Session, environment: Environment) -> None:
    """Every test, with every adapter on every preset."""
    run_tests(session, environment, "--full")


@nox.session(default=False)
@nox.parametrize("environment", [USUAL, XLA], ids=["usual", "xla"])
def architectures(session: nox.Session, environment: Environment) -> None:
    """Every model architecture on every preset."""
    run_tests(session, environment, "--full", "tests/models/test_architectures.py")


@nox.session(default=False)
@nox.parametrize(["environment", "count"], [(USUAL, 2000), (XLA, 300)], ids=["usual", "xla"])
def generated(session: nox.Session, environment: Environment, count: int) -> None:
    """Thousands of generated programs on both engines, against one CPU process. GENERATED_SEED picks others."""
    session.env["GENERATED_PROGRAMS"] = str(count)
    run_tests(session, environment, "--full", "tests/generated", "-k", "one_plain and (cpu0 or trn1)")


@nox.session(default=False)
def parallel_families(session: nox.Session) -> None:
    """Every language model of transformers that has a plan, under `tensor` and under `context`."""
    run_tests(session, USUAL, "--full", "-rP", "tests/parallel/test_every_family.py")


@nox.session(default=False)
def families(session: nox.Session) -> None:
    """Every language model of transformers on every preset, against the CPU."""
    sweep(session, "families")


@nox.session(default=False)
def operators(session: nox.Session) -> None:
    """torch's table of operators on every preset, with their gradients, against the CPU."""
    sweep(session, "operators")


@nox.session(default=False)
@nox.parametrize("environment", [USUAL, XLA], ids=["usual", "xla"])
def bench(session: nox.Session, environment: Environment) -> None:
    """The benchmarks, each beside its target."""
    enter_for_tests(session, environment)
    run(session, OFFLINE, "python", "-m", "benchmarks", *["--xla"] * (environment is XLA), *session.posargs)


@nox.session(default=False)
def oldest(session: nox.Session) -> None:
    """The core tests on Python 3.10 with torch 2.5."""
    enter(session, Environment("oldest", ("torch==2.5.*",), "3.10"), "test")
    run_pytest(session, *CORE_TESTS)


@nox.session(default=False)
def newest(session: nox.Session) -> None:
    """The core tests and those that need torch's private members, on the newest torch and Python on PATH."""
    enter(session, Environment("newest", ("torch", "--upgrade-package=torch"), NEWEST_PYTHON), "test")
    run_pytest(session, "tests/replicas", "tests/sharding", "tests/checkpoints", "tests/data", *CORE_TESTS)


def once(step: Callable[..., None], *arguments: object) -> None:
    """Take a step, unless this run of nox has. If another thread is taking it, wait for that."""
    with _locks.setdefault((step, arguments), threading.Lock()):
        if (step, arguments) not in _done:
            step(*arguments)
            _done.add((step, arguments))


def build_wheel() -> None:
    once(create, TOOLS)
    TOOLS.call("uv", "build", "--quiet", "--wheel", "--clear", "--out-dir", HOME / "wheel")


def create(environment: Environment) -> None:
    if environment.program("pip").exists():
        pass
    elif environment.python == sys.executable:
        environment.call(environment.python, "-m", "venv", HOME / environment.name)
    else:
        once(create, TOOLS)
        TOOLS.call("uv", "venv", "--quiet", "--seed", "--python", find_python(environment), HOME / environment.name)
    # pip for the usual torch, because it reads pip.conf, where people point to their CPU build. uv is faster.
    environment.call("pip", "install", "--quiet", "--no-compile", "uv", *[TORCH] * (TORCH in environment.torch))


def find_python(environment: Environment) -> str:
    """The wanted Python from PATH, pyenv, conda-forge or uv's downloads, or else the one that runs nox."""
    version, prefix = environment.python, HOME / f"python{environment.python}"
    installers = [
        ("uv", "python", "find", "--system", version),
        ("pyenv", "prefix", version),
        (
            "micromamba",
            "create",
            "--quiet",
            "--yes",
            "--prefix",
            str(prefix),
            "--channel=conda-forge",
            f"python={version}",
        ),
        ("uv", "python", "install", "--no-bin", version),
    ]
    for installer in installers:
        if program := shutil.which(installer[0], path=TOOLS.variables["PATH"]):
            done = subprocess.run([program, *installer[1:]], capture_output=True, text=True)
            if done.returncode == 0:
                return {"pyenv": done.stdout.strip(), "micromamba": str(prefix)}.get(installer[0], version)
    print(f"No Python {version} can be had, so the environment {environment.name} uses {platform.python_version()}.")
    return sys.executable


def install(environment: Environment, *groups: str) -> None:
    """Install torch, those dependency groups, and the project from its wheel."""
    once(create, environment)
    needed = [each for each in PROJECT["project"]["dependencies"] if each != "torch"]
    needed += [*environment.torch, *nox.project.dependency_groups(PROJECT, *groups)]
    environment.call("uv", "pip", "install", "--quiet", *needed)
    if environment.torch == XLA.torch:
        environment.call("python", "-c", LINK_LIBPYTHON)
    once(build_wheel)
    environment.call("uv", "pip", "install", "--quiet", "--no-deps", "--reinstall", *HOME.glob("wheel/*.whl"))


def prepare_tests(environment: Environment) -> None:
    once(install, environment, *environment.groups)
    fetch_model(environment)
    # This compiles the byte code once. Otherwise the first ranks would all do it at the same time.
    environment.call(OFFLINE, "python", "-c", IMPORT_FRAMEWORKS, PJRT_DEVICE="CPU", TPU_SKIP_MDS_QUERY="1")


def fetch_model(environment: Environment) -> None:
    """Now, because the tests run without a network. If this fails they skip, or fail in CI."""
    environment.call("python", "-c", FETCH_MODEL, check=False, HF_HUB_DISABLE_PROGRESS_BARS="1")


def enter(session: nox.Session, environment: Environment, *groups: str) -> None:
    once(install, environment, *groups)
    session.env.update(environment.variables)


def enter_for_tests(session: nox.Session, environment: Environment) -> None:
    if environment.torch == XLA.torch and not HAS_XLA:
        give_up = session.error if os.environ.get("CI") else session.skip
        give_up("torch-xla needs x86-64 Linux and Python 3.10 to 3.13")
    once(prepare_tests, environment)
    session.env.update(environment.variables)


def run(session: nox.Session, *command: str) -> None:
    # nox would look for the program on its own PATH.
    session.run(shutil.which(command[0], path=session.env["PATH"]) or command[0], *command[1:], external=True)


def sweep(session: nox.Session, table: str) -> None:
    for environment, presets in ((USUAL, EAGER_PRESETS), (XLA, XLA_PRESETS)):
        enter_for_tests(session, environment)
        session.env["PYTHONPATH"] = "tests"
        for preset in presets:
            run(session, OFFLINE, "python", "-m", "support.sweeps", table, preset, *session.posargs)


def run_tests(session: nox.Session, environment: Environment, *selection: str) -> None:
    enter_for_tests(session, environment)
    run_pytest(session, "-m", "xla" if environment is XLA else "not xla", *selection)


def run_pytest(session: nox.Session, *selection: str) -> None:
    workers = ("-n", str(min(os.cpu_count() or 1, 8)), "--dist", "loadgroup", "--no-loadscope-reorder")
    run(session, OFFLINE, "pytest", *workers, "--durations=15", *selection, *session.posargs)

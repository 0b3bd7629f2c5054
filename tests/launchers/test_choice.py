"""ACCELERATORS_LAUNCHER, and launchers from plugins."""

import sys

import pytest

from accelerators import Host, Launcher, LauncherError, PluginError, Ranks, _plugins, get_ranks, hookimpl, register
from support import launchers as by
from support.launchers import ranks_of

pytestmark = pytest.mark.quick

FORCE = "ACCELERATORS_LAUNCHER"
NESTED = by.srun(1, 2, 1) | by.torchrun(6, 8, 4)
GRID = {"GRID_TASK": 2}


@pytest.mark.parametrize(
    ("name", "launcher", "rank"),
    [("slurm", "slurm", 1), (" Slurm ", "slurm", 1), ("env", "env", 6), ("none", "none", 0), ("auto", "torchrun", 6)],
)
def test_forcing(name, launcher, rank):
    ranks = ranks_of(NESTED, {FORCE: name})
    assert (ranks.launcher, ranks.rank) == (launcher, rank)


def test_none_reads_no_variable():
    assert ranks_of({"RANK": "junk", "MASTER_PORT": "junk", FORCE: "none"}) == Ranks()


def test_an_unknown_name_suggests_the_nearest():
    with pytest.raises(LauncherError, match=r"ACCELERATORS_LAUNCHER='slrum'.*Did you mean 'slurm'"):
        ranks_of({FORCE: "slrum"})


@pytest.mark.parametrize(
    "name", ["torchrun", "torch_xla", "lightning", "env", "lsf", "openmpi", "mvapich", "hydra", "slurm", "pals", "pmi"]
)
def test_forcing_a_launcher_that_did_not_start_the_process(name):
    with pytest.raises(LauncherError, match=f"ACCELERATORS_LAUNCHER='{name}' is set. The {name} launcher needs"):
        ranks_of(by.sbatch(4), {FORCE: name})


class Grid(Launcher):
    name = "grid"

    def detect(self, host):
        return "GRID_TASK" in host.env

    def ranks(self, host):
        return Ranks(int(host.env["GRID_TASK"]), 4, master_addr="grid-0", master_port=7000)


@pytest.fixture
def add(monkeypatch):
    """Registers a plugin whose launcher is a Grid with some members replaced, until the test ends."""
    monkeypatch.setattr(_plugins, "_registered", {})

    def add(**members):
        class Plugin:
            @hookimpl
            def accelerators_launchers(self):
                return [type("Grid", (Grid,), members)()]

        register(Plugin())

    return add


def test_a_plugins_launcher(add):
    add()
    assert ranks_of(GRID) == Ranks(2, 4, master_addr="grid-0", master_port=7000, launcher="grid")
    assert ranks_of() == Ranks()
    assert ranks_of(NESTED, GRID, {FORCE: "grid"}).rank == 2


def test_the_users_address_wins_over_a_plugins(add):
    add()
    ranks = ranks_of(GRID, {"MASTER_ADDR": "mine", "MASTER_PORT": 1234})
    assert (ranks.master_addr, ranks.master_port) == ("mine", 1234)
    with pytest.raises(LauncherError, match="MASTER_PORT='70000'"):
        ranks_of(GRID, {"MASTER_PORT": 70000})


def test_by_default_it_is_inside_a_scheduler_and_outside_torchrun(add):
    add()
    assert ranks_of(by.srun(0, 2), GRID).launcher == "grid"
    assert ranks_of(GRID, by.torchrun(0, 2)).launcher == "torchrun"


def test_its_priority_moves_it(add):
    add(priority=5)
    assert ranks_of(GRID, by.srun(0, 2)).launcher == "slurm"


def test_it_replaces_a_shipped_one_of_its_name(add):
    add(name="slurm")
    assert ranks_of(by.srun(0, 2), GRID).master_addr == "grid-0"


def test_two_plugins_with_one_name_matter_only_when_it_is_chosen(add):
    add()
    add()
    assert ranks_of(by.srun(0, 2)).launcher == "slurm"
    with pytest.raises(PluginError, match="each register a launcher named 'grid'"):
        ranks_of(GRID)


def test_a_failing_detection_harms_no_other(add):
    add(detect=lambda self, host: sys.exit("no grid"))
    with pytest.warns(RuntimeWarning, match=r"'grid'.*no grid"):
        assert ranks_of(by.srun(0, 2)).launcher == "slurm"


@pytest.mark.parametrize("members", [{"name": "Not Lower"}, {"priority": "high"}], ids=str)
def test_a_nonsensical_launcher_is_left_out(add, members):
    add(**members)
    assert ranks_of(by.srun(0, 2), GRID).launcher == "slurm"


@pytest.mark.parametrize(
    ("members", "cause"), [({}, "ValueError.*'x'"), ({"ranks": lambda self, host: (0, 1)}, "not Ranks")]
)
def test_a_failure_to_read_ranks_names_the_plugin(add, members, cause):
    add(**members)
    with pytest.raises(LauncherError, match=rf"'grid' from register\(plugin\) failed in ranks\(\).*{cause}"):
        ranks_of({"GRID_TASK": "x"})


@pytest.mark.parametrize(("at_start", "address"), [({}, "c1"), ({"MASTER_ADDR": "mine"}, "mine")])
def test_a_disowned_variable_is_read_as_the_process_started_with_it(add, at_start, address):
    class Vendor:
        @hookimpl
        def accelerators_disowned_variables(self):
            return ["MASTER_ADDR"]

    register(Vendor())
    step = dict(by.host_with(by.srun(6, 8, 4)).env)
    snapshot = {"version": 1, "env": step | {"MASTER_ADDR": "localhost"}, "initial_env": step | at_start}
    assert get_ranks(host=Host.from_snapshot(snapshot)).master_addr == address

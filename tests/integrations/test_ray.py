import json
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

from support.example import example_env
from support.processes import Process, python
from support.ray import fit_all
from support.tiny_models import ROWS, Bigram, rows_per_step, train_by_hand, weights_of, with_support

pytestmark = [pytest.mark.frameworks, pytest.mark.timeout(1200)]

CORE = {"neuron_cores": 1}


@dataclass
class Cluster:
    folder: Path
    errors: dict
    bystander_lives: bool

    def reports(self, run):
        assert self.errors[run] is None, self.errors[run]
        return [torch.load(self.folder / run / f"report{rank}.pt", weights_only=False) for rank in range(2)]

    def graphs(self, run):
        """Whether each graph in the cache was compiled when that run ended."""
        return json.loads((self.folder / run / "graphs.json").read_text())


def run_cluster(folder, runs):
    # Ray's own configuration for Neuron kills whatever has this word in its command line.
    bystander = Process(python("import time; time.sleep(1200)", "xrt_run_server"))
    try:
        return Cluster(folder, fit_all(folder, runs), bystander.popen.poll() is None)
    finally:
        bystander.kill()


def simulating(preset, **more):
    return {"ACCELERATORS_SIMULATE": preset, **more}


@pytest.fixture(scope="module")
def eager(tmp_path_factory):
    example = with_support({"PYTHONPATH": example_env()["PYTHONPATH"]})
    runs = {
        # As if the node had been started by another job's torchrun.
        "cpu": {"env": {"TORCHELASTIC_RUN_ID": "other", "RANK": "5", "WORLD_SIZE": "8", "GROUP_RANK": "1"}},
        "example": {"env": example, "config": {"device": "example"}},
        "gaudi2-lazy": {"env": simulating("gaudi2-lazy"), "needs": {"HPU": 1}, "lightning": True},
        "trn2-native": {"env": simulating("trn2-native"), "needs": CORE, "die": True},
        "no precompilation": {"workers": 1, "config": {"precompile": True}},
        "unassigned": {"workers": 1, "env": simulating("trn2-native"), "needs": {"HPU": 1}},
    }
    return run_cluster(tmp_path_factory.mktemp("ray"), runs)


@pytest.fixture(scope="module")
def lazy(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ray")
    run = {"env": simulating("trn1-xla", NEURON_COMPILE_CACHE_URL=str(folder / "cache")), "needs": CORE}
    return run_cluster(folder, {"precompile": run | {"config": {"precompile": True}}, "trn1-xla": run})


def assert_trained_as_one(results, device_type, steps=None):
    assert all(result["devices"] == {device_type} for result in results)
    assert not set(results[0]["rows"]) & set(results[1]["rows"])
    steps, reference = steps or rows_per_step([result["rows"] for result in results], 2), Bigram()
    assert sorted(row for rows in steps for row in rows) == list(range(ROWS))
    train_by_hand(reference, steps, lr=0.1)
    for result in results:
        assert_close(result["weights"], weights_of(reference))


@pytest.mark.parametrize(
    ("cluster", "run", "device", "device_type"),
    [
        ("eager", "cpu", "cpu", "cpu"),
        ("eager", "example", "example", "cpu"),
        ("eager", "gaudi2-lazy", "hpu", "hpu"),
        ("eager", "trn2-native", "neuron", "neuron"),
        pytest.param("lazy", "trn1-xla", "neuron", "xla", marks=pytest.mark.xla),
    ],
)
def test_two_workers_train_as_one_process(request, cluster, run, device, device_type):
    cluster = request.getfixturevalue(cluster)
    reports = cluster.reports(run)
    for report in reports:
        assert (report["device"], report["was_live"], report["dry_run"]) == (device, True, False)
        assert report["ranks"] == report["ray_ranks"]
    every_step = [list(range(start, start + 4)) for start in range(0, ROWS, 4)]
    assert_trained_as_one([report["plain"] for report in reports], device_type, every_step)
    assert cluster.bystander_lives


@pytest.mark.parametrize(
    ("cluster", "run"),
    [("eager", "gaudi2-lazy"), ("eager", "trn2-native"), pytest.param("lazy", "trn1-xla", marks=pytest.mark.xla)],
)
def test_workers_take_the_devices_that_ray_assigned(request, cluster, run):
    reports = request.getfixturevalue(cluster).reports(run)
    assert all([report["physical"]] == report["assigned"] for report in reports)
    assert {report["physical"] for report in reports} == {"2", "3"}


def test_training_resumes_after_a_worker_is_killed(eager):
    # The second attempt saw only the rows after the checkpoint; its weights are compared above.
    assert [report["plain"]["rows"] for report in eager.reports("trn2-native")] == [[8, 10, 12, 14], [9, 11, 13, 15]]


def test_lightning_trains_inside_the_workers(eager):
    assert_trained_as_one([report["lightning"] for report in eager.reports("gaudi2-lazy")], "hpu")


def test_a_device_without_precompilation_says_so(eager):
    assert "cpu has no precompilation step" in eager.errors["no precompilation"]
    assert not list(eager.folder.glob("no precompilation/report*"))


def test_a_device_that_ray_did_not_assign_is_refused(eager):
    assert "but it would take neuron device 0" in eager.errors["unassigned"]


@pytest.mark.xla
def test_precompiling_leaves_the_real_run_nothing_to_compile(lazy):
    assert all(report["dry_run"] for report in lazy.reports("precompile"))
    graphs = lazy.graphs("precompile")
    assert graphs
    assert all(graphs.values())
    assert lazy.graphs("trn1-xla") == graphs

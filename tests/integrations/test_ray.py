import json
import pickle
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch.testing import assert_close

from accelerators import AcceleratorError, ArgumentError, PlacementError, Ranks
from support.example import example_env
from support.processes import Process, python
from support.ray import fit_all
from support.tiny_models import ROWS, Bigram, rows_per_step, train_by_hand, weights_of, with_support

pytestmark = [pytest.mark.frameworks, pytest.mark.timeout(1200), pytest.mark.xdist_group("ray")]

CORE = {"neuron_cores": 1}
REPLICATED = {"frameworks": ["lightning", "ray_data", "ray"]}
SHARDED = {"frameworks": ["lightning", "accelerate", "transformers"], "shard": True}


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
    # As if the node had been started by another job's torchrun.
    stale = {"TORCHELASTIC_RUN_ID": "other", "RANK": "5", "WORLD_SIZE": "8", "GROUP_RANK": "1"}
    runs = {
        "gaudi2-lazy": {"env": simulating("gaudi2-lazy", **stale), "needs": {"HPU": 1}, **REPLICATED},
        "trn2-native": {"env": simulating("trn2-native"), "needs": CORE, "die": True, **SHARDED},
        "unassigned": {"workers": 1, "env": simulating("trn2-native"), "needs": {"HPU": 1}},
    }
    return run_cluster(tmp_path_factory.mktemp("ray"), runs)


@pytest.fixture(scope="module")
def on_cpu(tmp_path_factory):
    example = with_support({"PYTHONPATH": example_env()["PYTHONPATH"]})
    runs = {"cpu": {"frameworks": ["ray_data", "ray"]}, "example": {"env": example, "config": {"device": "example"}}}
    return run_cluster(tmp_path_factory.mktemp("ray"), runs)


@pytest.fixture(scope="module")
def lazy(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ray")
    run = {"env": simulating("trn1-xla", NEURON_COMPILE_CACHE_URL=str(folder / "cache")), "needs": CORE}
    return run_cluster(folder, {"precompile": run | {"config": {"precompile": True}}, "trn1-xla": run})


@pytest.fixture(scope="module")
def reordered(tmp_path_factory):
    """The backend numbers these workers in another order than Ray."""
    run = {"env": simulating("tpu-v4-xla"), "frameworks": ["ray"]}
    return run_cluster(tmp_path_factory.mktemp("ray"), {"tpu-v4-xla": run})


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
        pytest.param("on_cpu", "cpu", "cpu", "cpu", marks=[pytest.mark.full, pytest.mark.floor]),
        pytest.param("on_cpu", "example", "example", "cpu", marks=[pytest.mark.full, pytest.mark.floor]),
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


@pytest.mark.parametrize(
    ("cluster", "run", "device_type"),
    [
        ("eager", "gaudi2-lazy", "hpu"),
        pytest.param("on_cpu", "cpu", "cpu", marks=[pytest.mark.full, pytest.mark.floor]),
        pytest.param("reordered", "tpu-v4-xla", "xla", marks=[pytest.mark.full, pytest.mark.xla]),
    ],
)
def test_a_script_written_for_ray_trains_on_the_device_and_keeps_its_checkpoint(request, cluster, run, device_type):
    cluster = request.getfixturevalue(cluster)
    reports = cluster.reports(run)
    assert [report["launched_as"] for report in reports] == ([1, 0] if device_type == "xla" else [0, 1])
    results = [report["ray"] for report in reports]
    assert [result["device"] for result in results] == [device_type] * 2
    assert_trained_as_one(results, device_type)
    (saved,) = (cluster.folder / run).rglob("ray.pt")
    assert_close(torch.load(saved)["hidden.weight"], results[0]["weights"]["hidden.weight"])
    assert json.loads((cluster.folder / run / "metrics.json").read_text())["batches"] == 4


def test_ray_data_moves_batches_with_the_range_check(eager):
    for report in eager.reports("gaudi2-lazy"):
        small, refusal = report["ray_data"]
        assert small == ("hpu", 1)
        assert f"holds {2**40}" in refusal


@pytest.mark.full
@pytest.mark.floor
def test_ray_data_keeps_large_integers_where_the_device_does(on_cpu):
    assert [report["ray_data"] for report in on_cpu.reports("cpu")] == [[("cpu", 1), ("cpu", 2**40)]] * 2


def test_lightning_trains_inside_the_workers(eager):
    assert_trained_as_one([report["lightning"] for report in eager.reports("gaudi2-lazy")], "hpu")


@pytest.mark.parametrize("framework", SHARDED["frameworks"])
def test_each_framework_shards_inside_the_workers(eager, framework):
    results = [report[framework] for report in eager.reports("trn2-native")]
    assert all(result["sharded"] for result in results)
    assert_trained_as_one(results, "neuron")


def test_a_device_without_precompilation_says_so():
    from accelerators.integrations._ray.worker import configure

    ranks = {"world_rank": 0, "world_size": 1, "local_rank": 0, "local_world_size": 1, "node_rank": 0}
    context = mock.Mock(**{f"get_{name}.return_value": value for name, value in ranks.items()})
    with (
        mock.patch("ray.train.get_context", return_value=context),
        mock.patch.dict("os.environ"),
        pytest.raises(ArgumentError, match="cpu has no precompilation step"),
    ):
        configure("127.0.0.1", 29500, "cpu", precompile=True)


def test_a_device_that_ray_did_not_assign_is_refused(eager):
    assert "but it would take neuron device 0" in eager.errors["unassigned"]
    assert not list(eager.folder.glob("unassigned/report*"))


@pytest.mark.floor
def test_the_configuration_takes_a_name_and_leaves_the_backend_to_the_device():
    from accelerators.integrations.ray import DeviceConfig

    assert pickle.loads(pickle.dumps(DeviceConfig("hpu", True))).to_dict().items() >= {("device", "hpu")}
    with pytest.raises(ArgumentError, match="must be a name"):
        DeviceConfig(torch.device("cpu"))
    with pytest.raises(TypeError, match="backend"):
        DeviceConfig(backend="gloo")


def test_claims_are_judged_node_by_node():
    from accelerators.integrations._ray.worker import Claim, check_claims

    def claim(node, physical, assigned, device="neuron", named=False):
        ids = {"neuron_cores": [assigned]} if assigned else {}
        return Claim(Ranks(0, 4, node_rank=node), device, named, physical, ids)

    check_claims([claim(0, "2", "3"), claim(0, "3", "2")], CORE)
    check_claims([claim(0, None, "0", "cpu", named=True)], CORE)
    with pytest.raises(PlacementError, match="may be another job's"):
        check_claims([claim(0, "2", "3"), claim(1, "3", "2")], CORE)
    with pytest.raises(PlacementError, match="only the CPU is usable"):
        check_claims([claim(0, None, "0", "cpu")], CORE)

    with mock.patch("accelerators.integrations._ray.worker._logger") as logger:
        check_claims([claim(0, "0", None)], {"a stranger's": 1})
        logger.warning.assert_not_called()
        check_claims([claim(0, "0", None)], {"CPU": 1})
        logger.warning.assert_called_once()


def test_only_a_finished_extraction_is_compiled_and_a_failure_fails_the_run():
    from ray.exceptions import RayTaskError

    from accelerators.integrations.ray import DeviceConfig

    config, workers = DeviceConfig(precompile=True), mock.Mock()
    workers.execute.side_effect = [[True, False]]
    config.backend_cls().on_shutdown(workers, config)
    assert workers.execute.call_count == 1

    workers.execute.side_effect = [[True, True], RayTaskError("compile", "", AcceleratorError("3 graphs failed"))]
    with pytest.raises(AcceleratorError, match="Precompilation failed: 3 graphs failed"):
        config.backend_cls().on_shutdown(workers, config)


@pytest.mark.xla
def test_precompiling_leaves_the_real_run_nothing_to_compile(lazy):
    assert all(report["dry_run"] for report in lazy.reports("precompile"))
    graphs = lazy.graphs("precompile")
    assert graphs
    assert all(graphs.values())
    assert lazy.graphs("trn1-xla") == graphs

"""The Trainer on each kind of device. `lightning_job.py` does the work, and these tests judge its reports."""

import functools

import pytest

from support import lightning_runs
from support.lightning_runs import NARROW_INT64, RUNS, assert_matches_reference, on_runs, runs_with

pytestmark = pytest.mark.frameworks


@pytest.fixture
def reports(run, tmp_path_factory):
    return functools.partial(lightning_runs.reports, run, tmp_path_factory=tmp_path_factory)


def assert_metrics_cover_all_samples(metrics, model):
    from support.lightning_model import SAMPLES, loader, loss_of

    (batch,) = loader(SAMPLES)
    expected = {
        "loss": loss_of(model(batch["word"]), batch).item(),
        "index_sum": sum(range(SAMPLES)),
        "index_min": 0,
        "index_max": SAMPLES - 1,
        "squared_error": sum(index**2 for index in range(SAMPLES)) / SAMPLES,
    }
    assert {name: metrics[name] for name in expected} == pytest.approx(expected, abs=1e-4)


@runs_with("fit")
def test_parameters_and_batches_are_on_the_device(run, reports):
    for rank, report in enumerate(reports("fit")):
        assert report["devices"] == [RUNS[run].device_type]
        assert (report["rank"], report["world_size"]) == (rank, RUNS[run].world_size)
        assert report["tied"] and report["tied_afterwards"]


@runs_with("init_module")
def test_init_module_builds_on_the_device(run, reports):
    assert [report["device"] for report in reports("init_module")] == [RUNS[run].device_type] * RUNS[run].world_size


@runs_with("init_module")
def test_a_seed_from_before_the_device_started_reaches_it(reports):
    for report in reports("init_module"):
        first, again = report["weights"]
        assert first == again


@on_runs("example")
def test_a_strangers_plugin_makes_the_steps(reports):
    for report in reports("fit"):
        assert report["name"] == "example"
        assert "step" in report["events"]


@runs_with("fit")
def test_ranks_split_the_data(reports):
    assert sorted(index for report in reports("fit") for index in report["seen"]) == list(range(16))


@on_runs("cpu-alone")
def test_a_single_rank_keeps_the_loaders_order(reports):
    assert reports("fit")[0]["seen"] == list(range(16))


@runs_with("fit")
def test_accumulated_and_clipped_steps_match_one_process(reports):
    assert_matches_reference(reports("fit"))


@runs_with("fit")
def test_resuming_continues_where_the_checkpoint_was_made(reports):
    resumed = [report["resumed"] for report in reports("fit")]
    assert sum(len(each["seen"]) for each in resumed) == 32
    assert_matches_reference(resumed)


@runs_with("fit")
def test_the_checkpoint_opens_anywhere(reports):
    (path,) = {report["checkpoint"] for report in reports("fit")}
    lightning_runs.assert_portable(path, ("state_dict", "net.mix.weight"))


@runs_with("fit")
def test_a_failed_save_is_raised_on_every_rank(reports):
    for report in reports("fit"):
        assert report["failed_save"].startswith("CheckpointError")
        assert "under_a_file.ckpt" in report["failed_save"]


@runs_with("fit")
def test_every_batch_ends_a_graph(reports):
    for report in reports("fit"):
        expected = [("train", "mark_step"), ("train", "step")] * 2 + [("evaluate", "mark_step")] * 4
        assert lightning_runs.steps_in(report["events"]) == expected


@runs_with("fit")
def test_logged_values_are_reduced_over_ranks(reports):
    from support.lightning_model import reference

    results = reports("fit")
    assert_metrics_cover_all_samples(results[0]["logged"], reference(*(report["seen"] for report in results)))


@on_runs("cpu", "gaudi2-lazy", "trn1-xla")
def test_device_statistics_are_logged(reports):
    logged = reports("fit")[0]["logged"]
    used, total = (logged[f"DeviceStatsMonitor.on_train_batch_end/memory_{name}_bytes"] for name in ("used", "total"))
    assert 0 < used < total


@on_runs("tpu-v4-xla")
def test_the_global_rank_is_the_backends_where_the_launchers_differs(reports):
    assert [(report["rank"], report["local_rank"]) for report in reports("fit")] == [(0, 1), (1, 0)]


@runs_with("evaluate")
@pytest.mark.parametrize("stage", ["validate", "test"])
def test_evaluation_uses_the_first_ranks_weights_and_all_data(reports, stage):
    from support.lightning_model import Net

    for report in reports("evaluate"):
        assert_metrics_cover_all_samples(report[stage], Net())


@runs_with("evaluate")
def test_each_sample_is_predicted_once(reports):
    from support.lightning_model import SAMPLES, Net, loader

    found = sorted((int(index), row) for report in reports("evaluate") for index, row in report["predict"].items())
    (batch,) = loader(SAMPLES)
    assert [index for index, _ in found] == list(range(SAMPLES))
    for (_, row), expected in zip(found, Net()(batch["word"]).tolist(), strict=True):
        assert row == pytest.approx(expected, abs=1e-5)


@runs_with("evaluate")
def test_a_batch_is_refused_only_where_the_device_would_truncate_it(run, reports):
    for report in reports("evaluate"):
        if run in NARROW_INT64:
            assert report["huge"].startswith(f'DTypeError: batch["index"] holds {2**40 + 6}')
        else:
            assert report["huge"] is None


@runs_with("manual")
@pytest.mark.parametrize("kind", ["plain", "accumulating"])
def test_manual_optimization_matches_one_process(reports, kind):
    assert_matches_reference([report[kind] for report in reports("manual")])


@runs_with("precisions")
def test_each_precision_is_used_or_refused(run, reports):
    lightning_runs.assert_precisions(run, reports("precisions"))


@runs_with("sigterm")
def test_sigterm_on_one_rank_stops_all_after_the_same_batch(reports):
    for report in reports("sigterm"):
        assert report == {"exit": "SIGTERMException", "batches": 1}

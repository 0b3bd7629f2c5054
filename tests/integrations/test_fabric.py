"""Fabric on each kind of device. `lightning_job.py` does the work, and these tests judge its reports."""

import functools

import pytest

from support import lightning_runs
from support.lightning_runs import NARROW_INT64, RUNS, assert_matches_reference, runs_with

pytestmark = pytest.mark.frameworks


@pytest.fixture
def reports(run, tmp_path_factory):
    return functools.partial(lightning_runs.reports, run, tmp_path_factory=tmp_path_factory)


@runs_with("fabric_fit")
def test_parameters_are_on_the_device(run, reports):
    for rank, report in enumerate(reports("fabric_fit")):
        assert report["devices"] == [RUNS[run].device_type]
        assert (report["rank"], report["world_size"]) == (rank, RUNS[run].world_size)
        assert report["tied"]


@runs_with("fabric_fit")
def test_ranks_split_the_data(run, reports):
    for rank, report in enumerate(reports("fabric_fit")):
        assert report["seen"] == list(range(rank, 16, RUNS[run].world_size))


@runs_with("fabric_fit")
def test_accumulated_and_clipped_steps_match_one_process(reports):
    assert_matches_reference(reports("fabric_fit"))


@runs_with("fabric_fit")
def test_loading_continues_where_the_checkpoint_was_made(reports):
    results = reports("fabric_fit")
    assert {report["epoch"] for report in results} == {1}
    assert_matches_reference([report["resumed"] for report in results])


@runs_with("fabric_fit")
def test_the_checkpoint_opens_anywhere(reports):
    lightning_runs.assert_portable(reports("fabric_fit")[0]["checkpoint"], ("model", "mix.weight"))


@runs_with("fabric_fit")
def test_every_batch_ends_a_graph(run, reports):
    evaluation = [("evaluate", "mark_step")] * (4 // RUNS[run].world_size)
    for report in reports("fabric_fit"):
        assert lightning_runs.steps_in(report["events"]) == [("train", "mark_step"), ("train", "step")] * 2 + evaluation


@runs_with("fabric_fit")
def test_data_is_refused_only_where_the_device_would_truncate_it(run, reports):
    for report in reports("fabric_fit"):
        for refusal in report["huge"]:
            assert refusal.startswith("DTypeError") if run in NARROW_INT64 else refusal is None
        assert report["unmoved"][0] == ["cpu", 2**40 + 6]


@runs_with("fabric_precisions")
def test_each_precision_is_used_or_refused(run, reports):
    lightning_runs.assert_precisions(run, reports("fabric_precisions"))


@runs_with("fabric_collectives")
def test_collectives_keep_fabrics_conventions(run, reports):
    ranks = range(RUNS[run].world_size)
    for rank, report in enumerate(reports("fabric_collectives")):
        assert report["in_place"] == sum(1 + each for each in ranks)
        assert report["mean"] == sum(ranks) / len(ranks)
        assert report["exact"] == sum(2**24 + each for each in ranks)
        assert report["gathered"] == [[each, 7] for each in ranks]
        assert report["gradient"] == 2 * (1 + rank) * len(ranks)
        assert report["broadcast"] == {"from": ranks[-1]}
        assert (report["any"], report["all"]) == (True, len(ranks) == 1)
        assert report["was_there"] == (rank > 0)


@runs_with("fabric_collectives")
def test_seed_everything_reaches_the_device(reports):
    for report in reports("fabric_collectives"):
        first, again, other = report["draws"]
        assert first == again != other

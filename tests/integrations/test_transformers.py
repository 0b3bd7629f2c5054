import pytest
import torch
from torch.testing import assert_close

from support.huggingface import MACHINES, run_job
from support.tiny_models import ROWS

pytestmark = pytest.mark.frameworks


@pytest.fixture(scope="module", params=MACHINES)
def job(request):
    return run_job(request.param)


def reports(job, scenario):
    return [rank[f"trainer_{scenario}"] for rank in job.ranks]


def test_each_rank_trains_on_the_device_with_its_own_rows(job):
    first, second = reports(job, "training")
    assert [first["state"], second["state"]] == [(0, 2, job.device_type), (1, 2, job.device_type)]
    assert first["devices"] == second["devices"] == {job.device_type}
    assert sorted(first["rows"] + second["rows"]) == list(range(ROWS))


def test_accumulated_and_clipped_training_matches_one_process(job):
    for report in reports(job, "training"):
        reference = report["reference"]
        assert [norm > 0.5 for _, norm in reference["logs"]] == [True, True]
        assert_close(report["weights"], reference["weights"])
        assert_close(report["logs"], reference["logs"], rtol=1e-5, atol=0)


def test_micro_batches_and_updates_end_in_a_mark(job):
    events = " ".join(reports(job, "training")[0]["events"])
    assert events.count("mark substep") == events.count("mark updated") == 2


def test_evaluation_gathers_each_row_once(job):
    for report in reports(job, "training"):
        assert_close(report["logits"], report["reference"]["logits"], rtol=1e-4, atol=1e-5)
        assert_close(report["labels"], report["reference"]["labels"])


def test_the_saved_model_loads_as_a_pretrained_one(job):
    for report in reports(job, "training"):
        assert_close(report["loaded"], report["weights"], rtol=0, atol=0)


def test_each_step_computes_and_recomputes_in_bfloat16(job):
    assert reports(job, "resume")[0]["passes"] == [torch.bfloat16] * 6


@pytest.mark.parametrize("point", ["within_epoch", "between_epochs"])
def test_a_resumed_run_repeats_the_uninterrupted_one(job, point):
    for report in reports(job, "resume"):
        assert_close(report[point], report["whole"])


def test_a_silent_failure_becomes_an_error_on_every_rank(job):
    for report in reports(job, "mistakes"):
        assert "each rank would train a model of its own" in report["bypassed"]
        assert "the ranks would not split the data" in report["world_size"]


def test_arguments_can_be_copied_and_written_out(job):
    for report in reports(job, "arguments"):
        assert report["copies"]
        assert report["json"]


def test_the_main_process_goes_first(job):
    assert [report["came_first"] for report in reports(job, "arguments")] == [True, False]

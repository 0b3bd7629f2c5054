import io

import pytest
import torch
from torch.testing import assert_close

from support.huggingface import MACHINES, run_job
from support.tiny_models import ROWS, Bigram, rows_per_step, train_by_hand, weights_of

pytestmark = pytest.mark.frameworks

LARGE = 2**24 + 1


@pytest.fixture(scope="module", params=MACHINES)
def job(request):
    return run_job(request.param)


def reports(job, scenario):
    return [rank[f"accelerate_{scenario}"] for rank in job.ranks]


def test_each_rank_trains_on_the_device_with_its_own_rows(job):
    first, second = reports(job, "training")
    assert [first["state"], second["state"]] == [(0, 2, job.device_type), (1, 2, job.device_type)]
    assert job.ranks[0]["device"] == job.device
    assert first["devices"] == second["devices"] == {job.device_type}
    assert sorted(first["rows"] + second["rows"]) == list(range(ROWS))


def test_the_main_process_is_the_backends_first_rank(job):
    assert [report["is_main"] for report in reports(job, "training")] == [True, False]
    assert [report["came_first"] for report in reports(job, "collectives")] == [True, False]
    assert job.ranks[0]["launcher_rank"] == (1 if job.machine == "reversed" else 0)


def test_accumulated_and_clipped_training_matches_one_process(job):
    ranks, reference = reports(job, "training"), Bigram()
    steps = rows_per_step([report["rows"] for report in ranks], 4)
    history = train_by_hand(reference, steps, max_norm=0.5, lr=0.1, momentum=0.9)
    assert len(history) == 2
    assert all(norm > 0.5 for _, norm in history)
    for report in ranks:
        assert_close(report["weights"], weights_of(reference))


def test_micro_batches_updates_and_evaluation_batches_end_in_a_mark(job):
    events = " ".join(reports(job, "training")[0]["events"])
    assert events.count("mark backward step") == 2
    assert events.count("mark step") == 2
    assert " ".join(reports(job, "collectives")[0]["marks"]).count(f"{job.device_type} mark") == 2


def test_collectives_are_exact(job):
    for rank, report in enumerate(reports(job, "collectives")):
        assert report["gather"] == [LARGE, LARGE + 2]
        assert report["sum"] == [2 * LARGE + 2]
        assert report["mean"] == 2
        assert report["padded"] == [[[-1, 1]], [[1, 1]]][rank]
        assert report["trigger"]


def test_evaluation_sees_each_row_once(job):
    for report in reports(job, "collectives"):
        assert report["evaluated"] == list(range(7))
        assert report["names"] == [f"row {row}" for row in range(7)]
        assert report["streamed"] == [LARGE + row for row in range(7)]


def test_batches_can_be_skipped(job):
    first, second = reports(job, "collectives")
    assert (first["rest"], second["rest"]) == ([(job.device_type, [4, 5])], [(job.device_type, [6, 0])])
    assert (first["stream_rest"], second["stream_rest"]) == ([[LARGE + 4, LARGE + 5]], [[LARGE + 6, LARGE]])


def test_a_batch_that_the_device_would_truncate_is_refused(job):
    report = reports(job, "collectives")[0]
    if job.machine in ("gaudi2-lazy", "trn2-native", "trn1-xla"):
        assert report["too_large"].startswith(f"DTypeError: batch holds {2**40}")
    else:
        assert report["too_large"] is None


def test_mixed_precision_reaches_the_device(job):
    report = reports(job, "precision")[0]
    assert report["inside"] == [torch.bfloat16, torch.bfloat16, torch.float32]
    assert (report["outside"], report["in_block"]) == (torch.float32, torch.bfloat16)


def test_a_pretrained_model_can_change_mode_on_the_device(job):
    assert reports(job, "pretrained")[0] == [(False, True)] * 2


def test_a_resumed_run_repeats_the_uninterrupted_one(job):
    for report in reports(job, "resume"):
        assert_close(report["resumed"], report["uninterrupted"])
        assert not report["resumed"]["hidden.weight"].allclose(report["saved"]["hidden.weight"])


def test_files_hold_host_tensors_under_the_models_own_names(job):
    report = reports(job, "resume")[1]
    assert_close(report["file"], report["saved"], rtol=0, atol=0)
    optimizer = torch.load(io.BytesIO(report["optimizer_file"]), weights_only=True)
    assert optimizer["state"][0]["momentum_buffer"].device.type == "cpu"


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        ("bypassed", "CollectiveError: Rank 1 updated its weights with other gradients than rank 0"),
        ("misplaced", "PlacementError: The parameter embedding.weight is on meta"),
        ("num_processes", "of 2, but Accelerate takes it for rank"),
        ("device", "but Accelerate uses meta"),
        ("distributed_type", "RendezvousError: Accelerate is in the mode NO"),
    ],
)
def test_a_silent_failure_becomes_an_error_on_every_rank(job, mistake, message):
    for report in reports(job, "mistakes"):
        assert message in report[mistake]


def test_end_training_closes_the_group(job):
    assert all("a group that is closed" in rank["ended"] for rank in job.ranks)

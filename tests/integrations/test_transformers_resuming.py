"""A run that resumes with another batch size, accumulation or number of ranks goes on at the next sample."""

import itertools

import pytest
import torch
from torch.utils.data import IterableDataset

from accelerators import CheckpointError
from support.trainers import ALONE, MARKS, QUIET, alone, trainer_jobs

pytestmark = [*MARKS, pytest.mark.floor]
SIZE = 22


class Recorder(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.batches = torch.nn.Parameter(torch.ones(8)), []

    def forward(self, index):
        self.batches.append(index.tolist())
        return {"loss": torch.nn.functional.dropout(self.weight).square().mean() * index.float().mean()}


class Stream(IterableDataset):
    def __iter__(self):
        return ({"index": index} for index in range(SIZE))


def run(folder, batch, accumulation=1, checkpoint=None, *, stream=False, stock=False, sampler=None, **options):
    """Trains for two epochs, unless `max_steps` is given. Returns this rank's batches, and the trainer."""
    from transformers import Trainer, TrainingArguments
    from transformers.trainer_pt_utils import LengthGroupedSampler

    from accelerators.integrations.transformers import DeviceArguments, DeviceTrainer

    sizes = {"per_device_train_batch_size": batch, "gradient_accumulation_steps": accumulation}
    options |= QUIET | sizes | {"num_train_epochs": 2, "save_steps": 1, "use_cpu": True, "learning_rate": 0.01}
    args = (TrainingArguments if stock else DeviceArguments)(str(folder), **options)
    data = Stream() if stream else list(Stream())
    trainer = (Trainer if stock else DeviceTrainer)(model := Recorder(), args, train_dataset=data)
    if sampler == "grouped":
        sampler = LengthGroupedSampler(batch * accumulation, lengths=[*range(SIZE)])
    if sampler:
        trainer._get_train_sampler = lambda *_: sampler
    trainer.train(checkpoint and str(checkpoint))
    return model.batches, trainer


def flat(batches):
    return list(itertools.chain(*batches))


@alone
@pytest.mark.parametrize("stock", [False, True], ids=["ours", "stock"])
def test_other_sizes_go_on_at_the_next_sample(stock, tmp_path):
    order = flat(run(tmp_path, 2, 2, stock=stock)[0])
    # An epoch has six steps, of which the last is shorter.
    for step, done, batch, accumulation, steps in ((1, 4, 3, 2, 8), (6, 22, 8, 1, 9), (8, 30, 1, 3, 13)):
        rest, trainer = run(tmp_path / "rest", batch, accumulation, tmp_path / f"checkpoint-{step}")
        assert flat(rest) == order[done:]
        assert (trainer.state.global_step, trainer.state.max_steps, trainer.state.epoch) == (steps, steps, 2)
        assert trainer.lr_scheduler.get_last_lr()[0] == 0


@alone
def test_a_second_resume_repeats_the_first(tmp_path):
    order = flat(run(tmp_path, 4, max_steps=11)[0])
    rest, first = run(tmp_path / "first", 3, 2, tmp_path / "checkpoint-2", max_steps=7)
    assert flat(rest) == order[8:34] and first.state.global_step == 7
    for step, done in ((3, 2), (5, 5), (6, 7)):
        again, second = run(tmp_path / "second", 3, 2, tmp_path / f"first/checkpoint-{step}", max_steps=7)
        assert again == rest[done:] and second.model.weight.equal(first.model.weight)


@alone
def test_the_shorter_last_update_of_a_resumed_epoch_is_applied(tmp_path):
    _, whole = run(tmp_path, 2, 2)
    _, resumed = run(tmp_path / "rest", 2, 2, tmp_path / "checkpoint-2")
    assert resumed.state.global_step == 12 and resumed.model.weight.equal(whole.model.weight)


@alone
@pytest.mark.parametrize("stock", [False, True], ids=["ours", "stock"])
def test_a_stream_goes_on_at_the_next_sample(stock, tmp_path):
    run(tmp_path, 4, stream=True, stock=stock, max_steps=8)
    for step, batch, expected in ((1, 3, range(4, 10)), (7, 4, range(4, 12)), (6, 5, range(10))):
        rest, _ = run(tmp_path / "rest", batch, 1, tmp_path / f"checkpoint-{step}", stream=True, max_steps=step + 2)
        assert flat(rest) == [*expected]


@alone
def test_an_order_that_may_depend_on_the_sizes_is_refused_within_an_epoch(tmp_path):
    run(tmp_path, 4, sampler=range(SIZE), max_steps=6)
    with pytest.raises(CheckpointError, match=r"batches of 4.*ignore_data_skip=True"):
        run(tmp_path / "rest", 2, 1, tmp_path / "checkpoint-1", sampler=range(SIZE))
    assert flat(run(tmp_path / "rest", 2, 1, tmp_path / "checkpoint-6", sampler=range(SIZE))[0]) == [*range(SIZE)]


@alone
def test_a_stream_with_several_workers_needs_its_batch_size(tmp_path):
    options = {"stream": True, "dataloader_num_workers": 2, "max_steps": 4}
    order = flat(run(tmp_path, 2, **options)[0])
    assert flat(run(tmp_path / "rest", 2, 3, tmp_path / "checkpoint-1", **options | {"max_steps": 2})[0]) == order[2:]
    with pytest.raises(CheckpointError, match="batches of 2"):
        run(tmp_path / "rest", 1, 2, tmp_path / "checkpoint-1", **options)


def batches_of_run(**options):
    return run(**options)[0]


@pytest.mark.parametrize("job", trainer_jobs("cpu"))
@pytest.mark.parametrize("data", [{}, {"stream": True}, {"sampler": range(SIZE)}], ids=["shuffled", "stream", "own"])
def test_another_number_of_ranks_goes_on_at_the_next_sample(job, data, tmp_path):
    def samples(where, name, steps, checkpoint=None):
        options = {"folder": tmp_path / name, "batch": 2, "checkpoint": checkpoint and tmp_path / checkpoint}
        return flat(flat(zip(*where.run(batches_of_run, max_steps=steps, **options, **data), strict=True)))

    order = samples(ALONE, "one", 15)
    assert samples(job, "two", 9, "one/checkpoint-3") == order[6:]
    assert samples(ALONE, "back", 9, "two/checkpoint-5") == order[14:22]
    if not data:  # As in a checkpoint of an earlier release, which has no record of the place.
        samples(job, "old", 2)
        state = tmp_path / "old/checkpoint-2/trainer_state.json"
        state.write_text(state.read_text().replace("DataPosition", "Other"))
        assert samples(ALONE, "back", 4, "old/checkpoint-2") == order[8:12]


@pytest.mark.parametrize("job", trainer_jobs("cpu"))
def test_samples_that_are_grouped_by_length_keep_their_order(job, tmp_path):
    def samples(where, name, checkpoint=None, **options):
        options |= {"folder": tmp_path / name, "checkpoint": checkpoint and tmp_path / checkpoint, "sampler": "grouped"}
        return flat(flat(zip(*where.run(batches_of_run, **options), strict=True)))

    order = samples(ALONE, "one", batch=2)
    assert samples(ALONE, "same", "one/checkpoint-13", batch=2) == order[26:]
    assert samples(job, "two", "one/checkpoint-13", batch=1) == order[26:]
    assert samples(ALONE, "back", "two/checkpoint-14", batch=2) == order[28:]
    rest = samples(job, "earlier", "one/checkpoint-2", batch=1)
    assert rest[:18] == order[4:22] and sorted(rest[18:]) == [*range(SIZE)]

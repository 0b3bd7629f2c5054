"""A prepared loader that is stopped and resumed gives the batches of one that was not."""

import copy
import itertools
import pickle
import warnings

import pytest
import torch
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, SubsetRandomSampler

from accelerators import ArgumentError
from support.accelerate import accelerate_job, fresh_accelerator, on_accelerate_ranks

pytestmark = [pytest.mark.frameworks, pytest.mark.floor]

SIZE, EPOCHS = 16, 3


class Stream(IterableDataset):
    def __iter__(self):
        return iter(range(SIZE))


class StatefulStream(IterableDataset):
    def __init__(self):
        self.done = 0

    def __iter__(self):
        while self.done < SIZE:
            self.done += 1
            yield self.done - 1
        self.done = 0

    def state_dict(self):
        return {"done": self.done}

    def load_state_dict(self, state):
        self.done = state["done"]


def build(kind, seed, rows=4, workers=0, stateful=True, **config):
    """`seed` differs between the runs, so only the state can make them shuffle alike."""
    from accelerate import DataLoaderConfiguration

    config = DataLoaderConfiguration(use_stateful_dataloader=stateful, **config)
    accelerator = fresh_accelerator(dataloader_config=config)
    torch.manual_seed(seed + accelerator.process_index)
    data = {"stream": Stream(), "stateful stream": StatefulStream()}.get(kind, range(SIZE))
    options = {"shuffle": kind in ("shuffled", "own generator"), "num_workers": workers}
    if kind == "subset":
        options["sampler"] = SubsetRandomSampler(data)
    if workers and not stateful:
        options["persistent_workers"] = True
    if kind == "own generator":
        options["generator"] = torch.Generator().manual_seed(seed)
    batch_size = rows if config.split_batches else rows // accelerator.num_processes
    return accelerator, accelerator.prepare(DataLoader(data, batch_size, **options))


def steps_of(accelerator, loaders):
    for loader in loaders:
        for batch in loader:
            yield accelerator.gather(batch).tolist()


def assert_whole_epochs(steps):
    samples = list(itertools.chain(*steps))
    assert [sorted(samples[start : start + SIZE]) for start in range(0, len(samples), SIZE)] == [
        [*range(SIZE)]
    ] * EPOCHS


def check_resume(kind, stops=(2, 4, 7), **options):
    accelerator, loader = build(kind, 0, **options)
    steps, states = [], [None]
    for step in steps_of(accelerator, [loader] * EPOCHS):
        steps.append(step)
        states.append(loader.state_dict())
    assert_whole_epochs(steps)
    for stop in stops:
        accelerator, loader = build(kind, 10, **options)
        loader.load_state_dict(copy.deepcopy(states[stop]))
        loader.load_state_dict(loader.state_dict())  # As if the run were stopped again before its first step.
        assert list(steps_of(accelerator, [loader] * (EPOCHS - stop // 4))) == steps[stop:], stop


@on_accelerate_ranks("cpu", full=["gaudi2-lazy", "trn1-xla"])
@pytest.mark.parametrize("kind", ["ordered", "shuffled", "own generator", "stream", "stateful stream"])
def test_a_stateful_loader_resumes_at_the_next_batch(kind):
    for dispatch, split in itertools.product((False, True), repeat=2):
        check_resume(kind, dispatch_batches=dispatch, split_batches=split)


@on_accelerate_ranks("cpu")
def test_a_stateful_loader_resumes_with_workers_and_with_a_seedable_sampler():
    check_resume("own generator", stops=(5,), workers=1)
    check_resume("shuffled", use_seedable_sampler=True, data_seed=3)


@on_accelerate_ranks("cpu", world_size=1)
@pytest.mark.parametrize("kind", ["shuffled", "stream"])
def test_a_stateful_loader_resumes_in_a_world_of_one(kind):
    check_resume(kind)


@on_accelerate_ranks("cpu")
@pytest.mark.parametrize("kind", ["shuffled", "subset", "own generator", "stream"])
@pytest.mark.parametrize("dispatch", [False, True], ids=["each rank", "dispatched"])
@pytest.mark.parametrize("stateful", [False, True], ids=["plain", "stateful"])
def test_skipping_goes_on_with_the_saved_epoch(kind, dispatch, stateful, tmp_path):
    check_skipping(kind, tmp_path, dispatch_batches=dispatch, stateful=stateful)


@on_accelerate_ranks("cpu", world_size=1)
@pytest.mark.parametrize("kind", ["shuffled", "subset"])
def test_one_rank_shuffles_as_torch_does_and_goes_on_with_that_shuffle(kind, tmp_path):
    steps = check_skipping(kind, tmp_path, stateful=False)
    torch.manual_seed(0)
    plain = DataLoader(
        range(SIZE), 4, kind == "shuffled", SubsetRandomSampler(range(SIZE)) if kind == "subset" else None
    )
    assert steps == [batch.tolist() for _ in range(EPOCHS) for batch in plain]


def skip_after_loading(folder, **options):
    accelerator, loader = build("shuffled", 10, stateful=False, **options)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*random operations will not repeat")
        accelerator.load_state(folder)
    return list(steps_of(accelerator, [accelerator.skip_first_batches(loader, 1)]))


def test_the_saved_shuffle_holds_on_another_world_size_and_with_persistent_workers(tmp_path):
    one, two = accelerate_job("cpu", 1), accelerate_job("cpu")
    for name, saver, loader, workers in (("down", two, one, 0), ("up", one, two, 0), ("workers", one, one, 1)):
        steps = saver.run(save_midway, folder=tmp_path / name, kind="shuffled", stateful=False, workers=workers)[0]
        assert loader.run(skip_after_loading, folder=tmp_path / name, workers=workers)[0] == steps[5:8], name


def check_skipping(kind, tmp_path, **options):
    from accelerate import skip_first_batches

    def run(loaders, stop):
        steps = []
        for step in steps_of(accelerator, loaders):
            steps.append(step)
            if len(steps) == stop:
                accelerator.save_state(tmp_path)
                accelerator.wait_for_everyone()
        return steps

    accelerator, loader = build(kind, 0, **options)
    steps = run([loader] * EPOCHS, stop=5)
    assert_whole_epochs(steps)

    accelerator, loader = build(kind, 10, **options)
    accelerator.load_state(tmp_path)
    assert run([skip_first_batches(loader, 1), loader], stop=1) == steps[5:]

    # That state was saved from within the shortened loader.
    accelerator, loader = build(kind, 20, **options)
    accelerator.load_state(tmp_path)
    rest = loader if options["stateful"] else skip_first_batches(skip_first_batches(loader, 1), 1)
    assert run([rest, loader], stop=None) == steps[6:]
    return steps


def save_midway(folder, kind, **options):
    accelerator, loader = build(kind, 0, **options)
    steps = []
    for step in steps_of(accelerator, [loader] * EPOCHS):
        steps.append(step)
        if len(steps) == 5:
            accelerator.save_state(folder)
    return steps


def resume(folder, kind, rows=4):
    accelerator, loader = build(kind, 10, rows)
    with pytest.warns(UserWarning) as caught:
        accelerator.load_state(folder)
    return [accelerator.gather_for_metrics(each).tolist() for _ in range(2) for each in loader], " ".join(
        str(each.message) for each in caught
    )


@pytest.mark.parametrize("kind", ["shuffled", "stream"])
def test_a_stateful_loader_resumes_on_another_world_size(kind, tmp_path):
    one, two = accelerate_job("cpu", 1), accelerate_job("cpu")
    for name, saver, loader in (("down", two, one), ("up", one, two)):
        steps = saver.run(save_midway, folder=tmp_path / name, kind=kind)[0]
        rest, warned = loader.run(resume, folder=tmp_path / name, kind=kind)[0]
        assert rest == steps[5:]
        assert "random operations will not repeat" in warned
    rest, _ = two.run(resume, folder=tmp_path / "up", kind=kind, rows=8)[0]
    assert list(itertools.chain(*rest)) == list(itertools.chain(*steps[5:]))


@on_accelerate_ranks("cpu")
def test_a_shortened_loader_counts_each_sample_once_and_pickles():
    accelerator = fresh_accelerator()
    loader = pickle.loads(pickle.dumps(accelerator.prepare(DataLoader(range(10), batch_size=2))))
    with pytest.raises(ArgumentError, match="use_stateful_dataloader=True"):
        loader.state_dict()
    rest = accelerator.skip_first_batches(loader, 1)
    assert [row for batch in rest for row in accelerator.gather_for_metrics(batch).tolist()] == [*range(4, 10)]


class Share(IterableDataset):
    def __init__(self, rank, shuffles=False):
        self.rank, self.shuffles = rank, shuffles

    def __iter__(self):
        return iter(torch.randperm(SIZE) if self.shuffles else range(self.rank, SIZE, 2))


@on_accelerate_ranks("cpu")
def test_data_is_never_split_twice():
    def seen(data, **options):
        loader = accelerator.prepare(DataLoader(data, batch_size=3, **options))
        return sorted(row for batch in loader for row in accelerator.gather_for_metrics(batch).tolist())

    accelerator = fresh_accelerator()
    rank = accelerator.process_index
    assert seen(range(SIZE), sampler=DistributedSampler(range(SIZE), 2, rank)) == [*range(SIZE)]
    for data in (range(rank, SIZE, 2), Share(rank)):
        with pytest.raises(ArgumentError, match=r"already split by rank.*different seeds"):
            seen(data)
    torch.manual_seed(rank)
    assert seen(Share(rank, shuffles=True)) == [*range(SIZE)], "only rank 0 reads a stream, so its shuffle is the job's"


@on_accelerate_ranks("cpu", full=["trn1-xla"])
def test_metrics_leave_out_the_samples_that_a_distributed_sampler_repeats():
    accelerator = fresh_accelerator()
    for size, batch_size, drop_last in ((1, 2, False), (7, 2, False), (7, 3, False), (7, 2, True), (7, 3, True)):
        sampler = DistributedSampler(range(size), 2, accelerator.process_index, shuffle=False)
        loader = accelerator.prepare(DataLoader(range(size), batch_size, sampler=sampler, drop_last=drop_last))
        tensors, objects = [], []
        for batch in loader:
            tensors += accelerator.gather_for_metrics({"rows": batch})["rows"].tolist()
            objects += accelerator.gather_for_metrics(batch.tolist())
        assert sorted(tensors) == sorted(objects) == [*range(6 if drop_last and batch_size == 3 else size)]

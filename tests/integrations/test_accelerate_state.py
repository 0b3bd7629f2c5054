"""`save_state` folders: those of the last release, those that Accelerate itself reads and writes, and their upkeep."""

import pickle
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close
from torch.utils.data import DataLoader

from accelerators import ArgumentError, CheckpointError
from support.accelerate import accelerate_job, fresh_accelerator, on_accelerate_ranks
from support.ranks import forked
from support.tiny_models import TOKENS, Bigram, weights_of

pytestmark = pytest.mark.frameworks

# Release 0.1.0 wrote these on two CPU ranks, after the first step of the run below and a seed of 40 + rank.
RELEASED = Path(__file__).parent / "released/accelerate-0.1.0"


def build(seed):
    model = Bigram(seed=seed)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    return model, optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5)


def train(model, optimizer, scheduler, batches):
    for batch in batches:
        model(batch).backward()
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
    return model


@pytest.mark.floor
@on_accelerate_ranks("cpu")
@pytest.mark.parametrize("shard", [False, True], ids=["whole", "sharded"])
def test_a_run_of_the_last_release_resumes(group, shard):
    from accelerate import DataLoaderConfiguration

    config = DataLoaderConfiguration(use_stateful_dataloader=True)
    accelerator = fresh_accelerator(shard=shard, dataloader_config=config, step_scheduler_with_optimizer=False)
    prepared = accelerator.prepare(*build(seed=9), DataLoader(TOKENS, batch_size=2))
    accelerator.load_state(RELEASED / "state")
    assert torch.initial_seed() == 40 + group.rank
    weights = group.broadcast_object(accelerator.get_state_dict(train(*prepared)))
    assert_close(dict(weights), dict(train(*build(seed=0), TOKENS.chunk(4)).state_dict()))


@on_accelerate_ranks("cpu")
def test_pickles_of_the_last_release_open():
    fresh_accelerator()
    accelerator, *loaders = pickle.loads((RELEASED / "objects.pkl").read_bytes())
    assert accelerator.reduce(torch.ones((), device=accelerator.device)) == 2
    for loader in loaders:
        assert len(list(loader)) == 2
        assert len(list(accelerator.skip_first_batches(loader, 1))) == 1


def one_more_step(folder, stock):
    from accelerate import Accelerator

    accelerator = Accelerator(cpu=True) if stock else fresh_accelerator()
    prepared = accelerator.prepare(*build(seed=9 if folder.exists() else 0))
    torch.manual_seed(1 if folder.exists() else 5)
    if folder.exists():
        accelerator.load_state(folder)
    train(*prepared, [TOKENS])
    accelerator.save_state(folder.with_name(folder.name + "+"), safe_serialization=not stock)
    return weights_of(prepared[0]), torch.initial_seed()


@pytest.mark.full
def test_stock_accelerate_and_the_adapter_resume_each_other(tmp_path):
    ours = accelerate_job("cpu", 1)
    ours.run(one_more_step, folder=tmp_path / "state", stock=False)
    forked(one_more_step, tmp_path / "state+", True)
    ((weights, seed),) = ours.run(one_more_step, folder=tmp_path / "state++", stock=False)
    assert_close(weights, weights_of(train(*build(seed=0), [TOKENS] * 3)))
    assert seed == 5


class Counter:
    value = 0

    def state_dict(self):
        return {"value": self.value}

    def load_state_dict(self, state):
        self.value = state["value"]


@pytest.mark.floor
@on_accelerate_ranks("cpu")
@pytest.mark.parametrize("shard", [False, True], ids=["whole", "sharded"])
def test_numbered_folders_hooks_and_registered_objects(shard, tmp_path):
    from accelerate.utils import ProjectConfiguration

    def start(*objects):
        config = ProjectConfiguration(str(tmp_path), automatic_checkpoint_naming=True, total_limit=2, iteration=8)
        accelerator = fresh_accelerator(shard=shard, project_config=config)
        accelerator.prepare(Bigram(), Bigram())
        accelerator.register_for_checkpointing(*objects)
        accelerator.register_save_state_pre_hook(lambda _, weights, folder: seen.append(len(weights)))
        accelerator.register_load_state_pre_hook(lambda models, folder: seen.append(Path(folder).name))
        return accelerator

    counter, seen = Counter(), []
    accelerator = start(counter)
    with pytest.raises(CheckpointError, match="holds no checkpoint"):
        accelerator.load_state()
    for value in range(3):
        counter.value = value
        accelerator.save_state()
    accelerator.wait_for_everyone()
    assert {path.name for path in (tmp_path / "checkpoints").iterdir()} == {"checkpoint_9", "checkpoint_10"}

    with pytest.raises(CheckpointError, match="register_for_checkpointing"):
        start().load_state()
    counter = Counter()
    accelerator = start(counter)
    accelerator.load_state()
    assert counter.value == 2
    assert seen == [0 if shard else 2] * 3 + ["checkpoint_10"]
    accelerator.project_configuration.iteration = 10
    with pytest.raises(ArgumentError, match="already exists"):
        accelerator.save_state()


@on_accelerate_ranks("cpu")
def test_the_main_process_can_save_a_whole_model_alone(group, tmp_path):
    accelerator = fresh_accelerator(gradient_accumulation_steps=2)
    model = accelerator.prepare(Bigram())
    with accelerator.accumulate(model):
        if accelerator.is_main_process:
            accelerator.save_state(tmp_path)
    group.barrier()
    accelerator = fresh_accelerator()
    model = accelerator.prepare(Bigram(seed=9))
    accelerator.load_state(tmp_path)
    assert accelerator.step == 1
    assert_close(weights_of(model.module), weights_of(Bigram()))

"""Accelerate's free functions on our devices, and the methods that change when gradients are averaged."""

import inspect

import pytest
import torch
from torch.testing import assert_close
from torch.utils.data import DataLoader

from accelerators import DTypeError
from support.accelerate import fresh_accelerator, on_accelerate_ranks
from support.ranks import forked
from support.tiny_models import TOKENS, Bigram, train_by_hand, weights_of

pytestmark = [pytest.mark.frameworks, pytest.mark.floor]

LARGE = 2**24 + 1  # The first integer that float32 rounds.
everywhere = on_accelerate_ranks("cpu", "trn1-xla", full=["gaudi2-lazy", "gaudi3-eager", "trn2-native", "tpu-v4-xla"])


@everywhere
def test_free_collectives_are_exact(device, group):
    from accelerate import PartialState, utils

    fresh_accelerator()
    for place in (device.to, torch.clone):
        number = place(torch.tensor([LARGE + 2 * group.rank]))
        assert utils.gather({"number": number})["number"].tolist() == [LARGE, LARGE + 2]
        assert utils.reduce(number, "sum").tolist() == [2 * LARGE + 2]
        assert utils.reduce(tensor=number, reduction="max").tolist() == [LARGE + 2]
        assert utils.reduce(place(torch.tensor(float(group.rank)))).item() == 0.5
        assert utils.broadcast([number], from_process=1)[0] is number
        assert number.tolist() == [LARGE + 2]
        flags = utils.pad_across_processes(place(torch.ones(1 + group.rank, dtype=torch.bool)))
        assert utils.gather(flags).tolist() == [True, False, True, True]
    assert utils.gather_object([{"rank": group.rank}]) == [{"rank": 0}, {"rank": 1}]
    objects = [group.rank, str(group.rank)]
    assert utils.broadcast_object_list(objects, from_process=1) is objects
    assert objects == [1, "1"]
    with PartialState().split_between_processes(torch.arange(6).view(3, 2), apply_padding=True) as own:
        assert utils.gather(own).tolist() == [[0, 1], [2, 3], [4, 5], [4, 5]]


@everywhere
def test_free_functions_seed_move_unwrap_and_save(device, group, preset, tmp_path):
    from accelerate import utils

    def draws():
        return group.all_gather_object((torch.rand(2, device=device.torch_device).tolist(), torch.rand(2).tolist()))

    accelerator = fresh_accelerator()
    utils.set_seed(3, device_specific=True)
    first, second = draws()
    assert first[0] != second[0]
    utils.set_seed(3)
    assert draws() == [first, first]
    utils.set_seed(3, device_specific=True)
    utils.synchronize_rng_states([device.device_type, "torch"])
    assert draws() == [first, first]

    moved = utils.send_to_device({"a": [torch.ones(1)], "b": torch.ones(1)}, accelerator.device, skip_keys="b")
    assert (moved["a"][0].device.type, moved["b"].device.type) == (device.device_type, "cpu")
    if preset in ("gaudi2-lazy", "trn2-native", "trn1-xla"):
        with pytest.raises(DTypeError, match=str(2**40)):
            utils.send_to_device([torch.tensor(2**40)], accelerator.device)

    bare = Bigram()
    assert utils.extract_model_from_parallel(accelerator.prepare(bare)) is bare
    utils.save(moved, tmp_path / "file")
    group.barrier()
    assert torch.load(tmp_path / "file")["a"][0].is_cpu


@everywhere
@pytest.mark.parametrize("through_accelerator", [True, False], ids=["accelerator", "tensor"])
def test_a_backward_pass_can_be_made_to_average(device, group, through_accelerator):
    accelerator, reference = fresh_accelerator(), Bigram()
    model = accelerator.prepare(Bigram())
    with accelerator.no_sync(model):
        first, second = (model(device.to(rows.chunk(2)[group.rank])) for rows in TOKENS.chunk(2))
    accelerator.backward(first)
    with accelerator.trigger_sync_in_backward(model):
        accelerator.backward(second) if through_accelerator else second.backward()
    sum(reference(rows) for rows in TOKENS.chunk(2)).backward()
    assert_close([each.grad.cpu() for each in model.parameters()], [each.grad for each in reference.parameters()])


@on_accelerate_ranks("cpu", full=["gaudi2-lazy", "trn2-native"])
def test_a_rank_with_fewer_batches_is_stood_in_for():
    accelerator, model, reference = fresh_accelerator(), Bigram(), Bigram()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    model, optimizer, loader = accelerator.prepare(model, optimizer, DataLoader(TOKENS[:3]))
    with accelerator.join_uneven_inputs([model], even_batches=False):
        for batch in loader:
            accelerator.backward(model(batch))
            optimizer.step()
            optimizer.zero_grad()
    # As in torch, the last step's gradient is still divided by both ranks.
    train_by_hand(reference, [[0, 1], [2]], loss=lambda model, rows: model(TOKENS[rows]) * len(rows) / 2, lr=0.1)
    assert_close(weights_of(accelerator.unwrap_model(model)), weights_of(reference))
    assert loader.batch_sampler.even_batches


@on_accelerate_ranks("cpu", full=["gaudi2-lazy"])
def test_accumulation_goes_on_beside_a_rank_that_has_run_out():
    accelerator, model, reference = fresh_accelerator(gradient_accumulation_steps=2), Bigram(), Bigram()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    model, optimizer, loader = accelerator.prepare(model, optimizer, DataLoader(TOKENS[:5]))
    with accelerator.join_uneven_inputs([model], even_batches=False):
        for batch in loader:
            with accelerator.accumulate(model):
                accelerator.backward(model(batch))
                optimizer.step()
                optimizer.zero_grad()
    train_by_hand(reference, [[0, 1, 2, 3], [4]], loss=lambda model, rows: model(TOKENS[rows]) * len(rows) / 4, lr=0.1)
    assert_close(weights_of(accelerator.unwrap_model(model)), weights_of(reference))


@on_accelerate_ranks("cpu", full=["gaudi2-lazy", "trn1-xla"])
def test_local_sgd_averages_the_weights_that_each_rank_reached_alone():
    from accelerate.local_sgd import LocalSGD

    accelerator, model, references = fresh_accelerator(), Bigram(), [Bigram(), Bigram()]
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    model, optimizer, loader = accelerator.prepare(model, optimizer, DataLoader(TOKENS[:4]))
    with LocalSGD(accelerator, model, local_sgd_steps=2) as local:
        for batch in loader:
            accelerator.backward(model(batch))
            optimizer.step()
            optimizer.zero_grad()
            local.step()
    for rank, each in enumerate(references):
        train_by_hand(each, [[rank], [rank + 2]], loss=lambda model, rows: model(TOKENS[rows]), lr=0.1)
    first, second = map(weights_of, references)
    assert_close(weights_of(accelerator.unwrap_model(model)), {key: (first[key] + second[key]) / 2 for key in first})


def reduce_before_during_and_after():
    from accelerate import PartialState
    from accelerate.utils import reduce

    def scaled():
        return reduce(torch.ones(()), scale=2).item()  # Stock Accelerate ignores the scale here.

    signature, _ = inspect.signature(reduce), PartialState(cpu=True)
    found = [scaled()]
    for last in (False, True):
        accelerator = fresh_accelerator()
        if last:
            accelerator.end_training()
        PartialState._reset_state()  # As building a plain TrainingArguments does.
        PartialState(cpu=True)
        found.append(scaled())
    return found, inspect.signature(reduce) == signature


def test_a_function_that_was_imported_first_is_ours_until_training_ends():
    assert forked(reduce_before_during_and_after, env={"USE_TORCH_XLA": "0"}) == ([1, 2, 1], True)

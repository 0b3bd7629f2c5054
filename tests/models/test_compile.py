"""A compiled module has the module's own keys, whatever it is wrapped in."""

import copy
import itertools
import pickle

import pytest
import torch
from torch import nn

from accelerators import unwrap
from support.ranks import PRESETS, on_ranks


def network():
    return nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2))


def names(module):
    return [*module.state_dict(), *(name for name, _ in module.named_parameters())]


@on_ranks("cpu", "trn2-native", "tpu-v4-xla", full=PRESETS)
def test_keys_and_unwrap_in_any_order(device):
    for order in [("compile",), ("compile", "compile"), *itertools.permutations(("compile", "data_parallel"))]:
        bare = model = device.to(network())
        expected = [("module." if "data_parallel" in order else "") + name for name in names(bare)]
        for wrap in order:
            model = getattr(device, wrap)(model)
        assert names(model) == expected and unwrap(model) is bare
        assert names(nn.ModuleDict({"part": model})) == [f"part.{name}" for name in expected]
        model.load_state_dict(model.state_dict())
    assert unwrap(torch.compile(device.data_parallel(torch.compile(bare)))) is bare


@on_ranks("cpu")
def test_checkpoints_of_torch_s_own_wrapper_load(device):
    for build in (
        lambda wrap: wrap(network()),
        lambda wrap: wrap(device.data_parallel(network())),
        lambda wrap: device.data_parallel(wrap(network())),
        lambda wrap: wrap(nn.Sequential(wrap(network()), network())),
    ):
        stored, model = build(torch.compile).state_dict(), build(device.compile)
        for tensor in stored.values():
            tensor.add_(1)
        model.load_state_dict(stored)
        assert all("_orig_mod." in key for key in stored)
        torch.testing.assert_close(list(model.state_dict().values()), list(stored.values()))


@on_ranks("gaudi2-lazy", "trn1-xla")
def test_they_load_where_nothing_is_compiled(device):
    stored, module = torch.compile(network()).state_dict(), device.to(network())
    assert device.compile(device.compile(module)) is module and len(module._load_state_dict_pre_hooks) == 1
    for tensor in stored.values():
        tensor.add_(1)
    module.load_state_dict(stored)
    torch.testing.assert_close([each.cpu() for each in module.state_dict().values()], list(stored.values()))


@on_ranks("cpu")
def test_only_the_result_runs_compiled_and_both_are_one_module(device):
    runs = []

    def backend(graph, inputs):
        return lambda *args: (runs.append(None), graph(*args))[1]

    bare, inputs = network(), torch.randn(4, 2)
    compiled = device.compile(bare, backend=backend)
    assert compiled.eval() is compiled and not bare.training and compiled[0] is bare[0]
    expected = bare(inputs)
    assert type(bare) is type(compiled[:1]) is nn.Sequential and not runs
    torch.testing.assert_close(compiled(inputs), expected)
    assert len(runs) == 1
    duplicate = copy.deepcopy(compiled)
    torch.testing.assert_close(duplicate(inputs), expected)
    assert len(runs) == 2 and duplicate[0].weight is not bare[0].weight
    restored = pickle.loads(pickle.dumps(device.compile(bare, backend="eager")))
    assert names(restored) == names(bare)
    torch.testing.assert_close(restored(inputs), expected)


@on_ranks("cpu")
def test_training_averages_in_any_order(device, group):
    def compiled(module):
        return device.compile(module, backend="eager")

    for build in (
        lambda layer: compiled(device.data_parallel(layer)),
        lambda layer: device.data_parallel(compiled(layer)),
        lambda layer: compiled(device.data_parallel(nn.Sequential(compiled(layer)))),
    ):
        layer, inputs = nn.Linear(1, 1), torch.tensor([[float(group.rank)]])
        model = build(layer)
        with model.no_sync():
            model(inputs).sum().backward()
        assert layer.weight.grad.item() == group.rank
        model(inputs).sum().backward()
        assert layer.weight.grad.item() == 1


@on_ranks("cpu")
def test_torch_s_distributed_checkpoint_finds_the_same_keys(device):
    from torch.distributed.checkpoint.state_dict import get_model_state_dict

    parent = nn.Sequential(device.compile(network()))
    assert [*get_model_state_dict(device.compile(parent))] == [*nn.Sequential(network()).state_dict()]


@pytest.mark.frameworks
@on_ranks(full=("cpu", "gaudi3-eager", "tpu-v4-xla"), preload="transformers")
def test_a_compiled_llama_is_still_a_transformers_model(device, preset, tmp_path, group):
    from transformers import AutoModelForCausalLM, LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    bare, ids = LlamaForCausalLM(LlamaConfig(vocab_size=8, use_cache=False, **sizes)), torch.tensor([[1, 2, 3]])
    expected = bare(ids).logits
    model = device.compile(device.to(bare), **{"backend": "eager"} if preset == "cpu" else {})
    with device.autocast():
        logits = model(device.to(ids)).logits
    torch.testing.assert_close(logits.cpu().float(), expected, atol=0.01, rtol=0.05)
    state = device.full_state_dict(model)
    if group.is_main:
        model.save_pretrained(tmp_path, state_dict=state)
        loaded = AutoModelForCausalLM.from_pretrained(tmp_path)
        assert loaded.config.architectures == ["LlamaForCausalLM"]
        torch.testing.assert_close(loaded(ids).logits, expected)

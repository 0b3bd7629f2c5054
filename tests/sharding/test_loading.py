"""A module on meta gets its values from a file, or from its own initialisers."""

import pytest
import torch
from safetensors.torch import save_file
from torch import nn

from support import sharding
from support.ranks import Job, on_ranks

on_cpu = on_ranks("cpu", preload="transformers")
SMALL = {"hidden_size": 8, "intermediate_size": 12, "num_hidden_layers": 2, "num_attention_heads": 2}
ARCHITECTURES = {
    "GPT2LMHeadModel": {"vocab_size": 37, "n_embd": 8, "n_layer": 2, "n_head": 2, "n_positions": 8},
    "BertForMaskedLM": {"vocab_size": 37, **SMALL},
    "T5ForConditionalGeneration": {
        "vocab_size": 37,
        "d_model": 8,
        "d_kv": 4,
        "d_ff": 12,
        "num_layers": 2,
        "num_heads": 2,
    },
    "MixtralForCausalLM": {"vocab_size": 37, "num_key_value_heads": 1, "num_local_experts": 11, **SMALL},
    "ViTForImageClassification": {"image_size": 8, "patch_size": 4, **SMALL},
    "ResNetForImageClassification": {"embedding_size": 4, "hidden_sizes": [4, 8], "depths": [1, 1]},
}


def network():
    return nn.Sequential(nn.Linear(3, 5), nn.BatchNorm1d(5), nn.Linear(5, 1))


def on_meta(build):
    with torch.device("meta"):
        return build()


def written(group, write):
    if group.rank == 0:
        write()
    group.barrier()


def assert_same_model(device, group, model, reference, **inputs):
    sharding.assert_same_state(sharding.whole_state(device, group, model), reference)
    torch.testing.assert_close(dict(model.module.named_buffers()), dict(reference.named_buffers()))
    inputs = inputs or {"input_ids": sharding.TOKENS[0, 0]}
    with torch.no_grad():
        torch.testing.assert_close(model.eval()(**inputs)[0], reference.eval()(**inputs)[0])


@on_ranks(quick="cpu")
@pytest.mark.parametrize("form", ["safetensors", "torch", "wrapped", "training state", "folder"])
def test_files(device, group, form, tmp_path):
    torch.manual_seed(0)
    reference, path = network(), tmp_path / "weights"
    reference(torch.randn(4, 3))
    state = reference.state_dict()
    writers = {
        "safetensors": lambda: save_file(state, path),
        "torch": lambda: torch.save(state, path),
        "wrapped": lambda: torch.save({f"module._orig_mod.{key}": value for key, value in state.items()}, path),
        "training state": lambda: torch.save({"step": 3, "ema": network().state_dict(), "model": state}, path),
        "folder": lambda: (path.mkdir(), torch.save(state, path / "pytorch_model.bin")),
    }
    written(group, writers[form])
    model = device.shard(on_meta(network), weights=str(path))
    sharding.assert_same_state(sharding.whole_state(device, group, model), reference)


@on_ranks(quick="cpu")
def test_weights_that_are_left_over_are_named(device, group, tmp_path):
    written(group, lambda: torch.save(network().state_dict(), tmp_path / "weights"))
    with pytest.warns(UserWarning, match="holds 2.weight, for which the module has no place"):
        device.shard(on_meta(network)[:2], weights=tmp_path / "weights")


@on_ranks(quick="cpu")
def test_only_rank_zero_needs_values(device, group):
    module = on_meta(network) if group.rank else network()
    expected = group.broadcast_object(None if group.rank else dict(module.state_dict()))
    with torch.device("meta"):
        model = device.shard(module)
    torch.testing.assert_close(sharding.whole_state(device, group, model), expected, atol=0, rtol=0)


@pytest.mark.frameworks
@on_cpu
@pytest.mark.parametrize("name", ARCHITECTURES)
def test_stock_architectures(device, group, name, tmp_path):
    import transformers

    cls = getattr(transformers, name)
    torch.manual_seed(0)
    reference = cls(cls.config_class(**ARCHITECTURES[name]))
    written(group, lambda: reference.save_pretrained(tmp_path))
    inputs = {"pixel_values": torch.ones(2, 3, 8, 8)} if "Image" in name else {"input_ids": sharding.TOKENS[0, 0]}
    if name.startswith("T5"):
        inputs["decoder_input_ids"] = sharding.TOKENS[0, 1]
    model = device.shard(on_meta(lambda: cls(reference.config)), weights=tmp_path)
    assert_same_model(device, group, model, reference, **inputs)

    # Without the file, each tensor is drawn as the class itself draws it.
    state = sharding.whole_state(device, group, device.shard(on_meta(lambda: cls(reference.config))))
    for key, value in reference.state_dict().items():
        if value.unique().numel() == 1:
            assert torch.equal(state[key], value), key
        elif value.numel() > 60:
            assert 0.6 < state[key].std() / value.std() < 1.6, key


@pytest.mark.frameworks
@on_cpu
def test_a_base_models_file_in_bfloat16_and_the_reverse(device, group, tmp_path):
    reference = sharding.llama()
    for parameter in reference.parameters():
        parameter.data = parameter.data.bfloat16().float()
    written(group, lambda: sharding.llama().model.bfloat16().save_pretrained(tmp_path / "base"))
    written(group, lambda: reference.save_pretrained(tmp_path / "whole"))
    assert_same_model(device, group, device.shard(sharding.llama_on_meta(), weights=tmp_path / "base"), reference)
    base = device.shard(sharding.llama_on_meta().model, weights=tmp_path / "whole")
    assert_same_model(device, group, base, reference.model)


@pytest.mark.frameworks
@on_cpu
def test_lora_over_a_base_on_meta(device, group, tmp_path):
    reference, tokens = sharding.llama(), sharding.TOKENS[0, 0]
    written(group, lambda: reference.save_pretrained(tmp_path))
    model = device.shard(sharding.with_lora(sharding.llama_on_meta()), weights=tmp_path)
    torch.testing.assert_close(model(input_ids=tokens).logits, reference(tokens).logits)
    state = sharding.whole_state(device, group, model)
    adapters = {key: bool(value.any()) for key, value in state.items() if "lora_" in key}
    assert len(adapters) == 8 and adapters == {key: "lora_A" in key for key in adapters}


@pytest.mark.frameworks
@on_cpu
def test_a_new_head_on_the_cpu_keeps_its_values(device, group, tmp_path):
    reference, module = sharding.llama(), sharding.llama_on_meta()
    written(group, lambda: reference.save_pretrained(tmp_path))
    for each in (reference, module):
        torch.manual_seed(0)
        each.lm_head = nn.Linear(10, 3)
    assert_same_model(device, group, device.shard(module, weights=tmp_path), reference)


def initialised(device, group, seed):
    device.manual_seed(seed + group.rank)
    return device.full_state_dict(device.shard(sharding.llama_on_meta()))


@pytest.mark.frameworks
def test_initial_values_depend_on_the_seed_and_not_on_the_world_size():
    one, two = (Job("cpu", world_size=size, preload="transformers") for size in (1, 2))
    state = one.run(initialised, seed=1)[0]
    torch.testing.assert_close(two.run(initialised, seed=1)[0], state, atol=0, rtol=0)
    first, second = (f"model.layers.{index}.mlp.up_proj.weight" for index in (0, 1))
    assert not torch.equal(state[first], state[second])
    assert not torch.equal(state[first], one.run(initialised, seed=2)[0][first])


@on_cpu
@pytest.mark.parametrize("lora", [False, True])
def test_a_file_fills_the_model_inside_a_wrapper(device, group, tmp_path, lora):
    reference, inner, head = sharding.llama(), sharding.llama_on_meta(), nn.Linear(2, 2)
    written(group, lambda: reference.save_pretrained(tmp_path))
    inner, bias = sharding.with_lora(inner) if lora else inner, group.broadcast(head.bias.detach().clone())
    model = device.shard(nn.Sequential(nn.Sequential(inner), head), weights=tmp_path)
    state = sharding.whole_state(device, group, model)
    assert torch.equal(state.pop("1.bias"), bias)
    found = {
        key.removeprefix("0.0.").replace("base_model.model.", "").replace("base_layer.", ""): value
        for key, value in state.items()
    }
    torch.testing.assert_close({key: found[key] for key in reference.state_dict()}, dict(reference.state_dict()))

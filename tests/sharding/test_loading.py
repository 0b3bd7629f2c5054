"""A module on meta gets its values from a file, or from its own initialisers."""

import copy
from contextlib import nullcontext

import pytest
import torch
from safetensors.torch import save, save_file
from torch import nn

from accelerators import ArgumentError, Checkpoints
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
@pytest.mark.parametrize("form", ["Checkpoints", "one step", "dcp.save", "safetensors at a URL", "torch at a URL"])
def test_folders_of_checkpoints_and_urls(device, group, form, tmp_path):
    import fsspec
    import torch.distributed.checkpoint as dcp

    torch.manual_seed(0)
    reference, weights = network(), tmp_path
    reference(torch.randn(4, 3))
    if form == "dcp.save":
        written(group, lambda: dcp.save({"model": reference.state_dict()}, checkpoint_id=tmp_path, no_dist=True))
    elif "URL" in form:
        weights = f"memory://{tmp_path.name}" + "/weights.pt" * form.startswith("torch")
        with fsspec.open(weights if form.startswith("torch") else f"{weights}/model.safetensors", "wb") as file:
            torch.save(reference.state_dict(), file) if form.startswith("torch") else file.write(
                save(reference.state_dict())
            )
    else:
        checkpoints, model = Checkpoints(tmp_path), device.shard(copy.deepcopy(reference))
        checkpoints.save({"model": model, "optimizer": torch.optim.Adam(model.parameters())}, 1)
        checkpoints.wait()
        weights = next(tmp_path.glob("step*")) if form == "one step" else tmp_path
    model = device.shard(on_meta(network), weights=weights)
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


@pytest.mark.frameworks
@on_cpu
@pytest.mark.parametrize("how", ["init_empty_weights", "to"])
def test_ties_that_the_way_to_meta_has_lost_come_back(device, group, how):
    from accelerate import init_empty_weights

    with init_empty_weights() if how == "init_empty_weights" else nullcontext():
        module = sharding.llama()
    model = device.shard(module.to("meta") if how == "to" else module)
    assert len(list(model.parameters())) == len(list(sharding.llama().parameters()))
    assert model.module.lm_head.weight is model.module.model.embed_tokens.weight


@pytest.mark.frameworks
@on_cpu
def test_a_tie_is_undone_where_from_pretrained_undoes_it(device, group, tmp_path):
    reference = sharding.llama()
    reference.lm_head.weight = nn.Parameter(-reference.lm_head.weight.detach())
    written(group, lambda: save_file(reference.state_dict(), tmp_path / "model.safetensors"))
    assert_same_model(device, group, device.shard(sharding.llama_on_meta(), weights=tmp_path), reference)


@pytest.mark.frameworks
@on_cpu
def test_a_folders_generation_config_is_taken_under_the_programs_own_settings(device, group, tmp_path):
    reference, module = sharding.llama(), sharding.llama_on_meta()
    reference.generation_config.update(max_new_tokens=3, suppress_tokens=[5], _from_model_config=False)
    reference.generation_config.lang_to_id = {"<|en|>": 4}
    written(group, lambda: reference.save_pretrained(tmp_path))
    module.generation_config.max_new_tokens = 2
    config = device.shard(module, weights=tmp_path).module.generation_config
    assert (config.max_new_tokens, config.suppress_tokens, config.lang_to_id) == (2, [5], {"<|en|>": 4})


class Fused(nn.Module):
    """Version 1 had `query` and `key` apart, and transposed."""

    _version = 2

    def __init__(self):
        super().__init__()
        self.both, self.norm, self.count = nn.Linear(3, 4, bias=False), nn.BatchNorm1d(4), 0
        self.scaled = nn.utils.parametrizations.weight_norm(nn.Linear(4, 2))

    def _load_from_state_dict(self, state, prefix, metadata, *args):
        if metadata.get("version", 1) < 2:
            state[f"{prefix}both.weight"] = torch.cat([state.pop(prefix + name).T for name in ("query", "key")])
        super()._load_from_state_dict(state, prefix, metadata, *args)

    def get_extra_state(self):
        return {"count": self.count}

    def set_extra_state(self, state):
        self.count = state["count"]


@on_ranks(quick="cpu")
@pytest.mark.parametrize("old", [False, True])
def test_weights_takes_the_keys_that_load_state_dict_takes(device, group, tmp_path, old):
    torch.manual_seed(0)
    state = Fused().state_dict()
    state["_extra_state"] = {"count": 7}
    if old:
        state = dict(state, query=torch.randn(3, 2), key=torch.randn(3, 2))
        for index, name in enumerate(("weight_g", "weight_v")):
            state[f"scaled.{name}"] = state.pop(f"scaled.parametrizations.weight.original{index}")
        del state["both.weight"], state["norm.num_batches_tracked"]
    written(group, lambda: torch.save({"model": state}, tmp_path / "weights"))
    (reference := Fused()).load_state_dict(state)
    model = device.shard(on_meta(Fused), weights=tmp_path / "weights")
    torch.testing.assert_close(sharding.whole_state(device, group, model), dict(reference.state_dict()))


class Plain(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(32, 32), nn.Linear(32, 32, bias=False)
        self.layers = nn.Sequential(nn.Linear(32, 32), nn.Linear(32, 32))


class TiedToTheHead(Plain):
    def __init__(self):
        super().__init__()
        self.embed.weight = self.head.weight


class TiedToTheEmbedding(Plain):
    def __init__(self):
        super().__init__()
        self.head.weight = self.embed.weight


class WithInitWeights(TiedToTheHead):
    def __init__(self):
        super().__init__()
        self.init_weights()

    def init_weights(self):
        nn.init.normal_(self.embed.weight, std=5)
        self.layers[1].weight.data.zero_()


class AppliedToAPart(Plain):
    def __init__(self, zero_head=False):
        super().__init__()
        self.layers.apply(self.init_weights)
        if zero_head:
            nn.init.zeros_(self.head.weight)

    def init_weights(self, module):
        if isinstance(module, nn.Linear):
            nn.init.trunc_normal_(module.weight, std=0.01)


@on_ranks(quick="cpu")
@pytest.mark.parametrize("build", [TiedToTheHead, TiedToTheEmbedding, WithInitWeights, AppliedToAPart])
def test_a_module_from_meta_is_drawn_as_its_constructor_draws_it(device, group, build):
    torch.manual_seed(0)
    reference, model = build(), device.shard(on_meta(build))
    assert len(list(model.parameters())) == len(list(reference.parameters()))
    for key, value in sharding.whole_state(device, group, model).items():
        assert value.dim() == 1 or value.std().item() == pytest.approx(
            reference.state_dict()[key].std().item(), rel=0.2
        ), key


class ThroughData(Plain):
    def __init__(self):
        super().__init__()
        self.head.weight.data.mul_(0.1)


class SkippedOnMeta(Plain):
    def __init__(self):
        super().__init__()
        self.prepare()

    def prepare(self):
        nn.init.orthogonal_(self.head.weight)


class Replaced(Plain):
    def __init__(self):
        super().__init__()
        self.head.weight = nn.Parameter(torch.ones(32, 32))


def zeroed_afterwards():
    module = Plain()
    nn.init.zeros_(module.head.weight)
    return module


def zeroed_and_copied():
    return copy.deepcopy(AppliedToAPart(zero_head=True))


def tied_afterwards():
    module = Plain()
    module.head.weight = module.embed.weight
    return module


@on_ranks(quick="cpu")
@pytest.mark.parametrize(
    "build", [ThroughData, SkippedOnMeta, Replaced, zeroed_afterwards, zeroed_and_copied, tied_afterwards]
)
def test_values_that_meta_has_lost_are_refused_by_name_unless_weights_has_them(device, group, tmp_path, build):
    module = on_meta(build)
    with pytest.raises(ArgumentError, match=r"(sets|embed\.weight,) head\.weight\b.*init_weights\(\)"):
        device.shard(module)
    torch.manual_seed(0)
    reference = build()
    written(group, lambda: torch.save(reference.state_dict(), tmp_path / "weights"))
    model = device.shard(module, weights=tmp_path / "weights")
    sharding.assert_same_state(sharding.whole_state(device, group, model), reference)


@pytest.mark.frameworks
@on_cpu
def test_whisper_detects_a_language_and_generates_as_from_pretrained_does(device, group, tmp_path):
    from transformers import GenerationConfig, WhisperConfig, WhisperForConditionalGeneration

    torch.manual_seed(0)
    layers = {
        f"{side}_{size}": 2 for side in ("encoder", "decoder") for size in ("layers", "attention_heads", "ffn_dim")
    }
    ids = {"pad_token_id": 0, "bos_token_id": 0, "eos_token_id": 0, "decoder_start_token_id": 1}
    sizes = {"vocab_size": 24, "num_mel_bins": 4, "d_model": 8, "max_source_positions": 5, "init_std": 1.0}
    config = WhisperConfig(**layers, **ids, **sizes, begin_suppress_tokens=None)
    saved = WhisperForConditionalGeneration(config)
    languages = {"lang_to_id": {"<|en|>": 20, "<|de|>": 21}, "task_to_id": {"transcribe": 22}, "is_multilingual": True}
    saved.generation_config = GenerationConfig(**ids, **languages, no_timestamps_token_id=23, max_length=8)
    written(group, lambda: saved.save_pretrained(tmp_path))
    reference = WhisperForConditionalGeneration.from_pretrained(tmp_path)
    model = device.shard(on_meta(lambda: WhisperForConditionalGeneration(config)), weights=tmp_path).eval()
    features = torch.randn(2, 4, 10)
    found, expected = (
        each.generate(features, return_dict_in_generate=True).sequences for each in (model.module, reference)
    )
    assert found.tolist() == expected.tolist()
    assert found[0, 1] in (20, 21)


def draw_small(layer):
    if isinstance(layer, nn.Linear):
        layer.weight.data.normal_(0, 0.02)


def built_and_truncated():
    net = on_meta(network)
    for parameter in net.parameters():
        nn.init.trunc_normal_(parameter, std=0.02)
    return net


def shard_after_apply(device):
    device.shard(on_meta(network).apply(draw_small))


def shard_after_a_loop(device):
    device.shard(built_and_truncated())


def shard_after_a_statement(device):
    net = on_meta(network)
    net[2].bias.data.zero_()
    device.shard(net)


@on_ranks("cpu")
@pytest.mark.parametrize(
    ("script", "message"),
    [
        (shard_after_apply, r"draw_small\(\) sets 0.weight"),
        (shard_after_a_loop, r"built_and_truncated\(\) sets 0.weight"),
        (shard_after_a_statement, r"shard_after_a_statement\(\) sets .*bias"),
    ],
)
def test_a_write_after_the_constructor_that_leaves_no_trace_on_meta_is_refused(device, group, script, message):
    with pytest.raises(ArgumentError, match=message):
        script(device)


@on_ranks("cpu")
def test_writes_to_other_tensors_or_after_shard_are_not_taken_for_lost_ones(device, group):
    noise = torch.empty(3)
    noise.data.normal_()
    model = device.shard(on_meta(network))
    model.module[2].bias.data.fill_(2)
    assert model.module[2].bias.sum() == 2


class WithArgument(nn.Linear):
    def __init__(self):
        super().__init__(3, 3)
        self.init_weights(0.3)

    def init_weights(self, value=0.02):
        nn.init.constant_(self.bias, value)


def init_weights(layer):
    layer.bias.data.zero_()


class WithFunction(nn.Linear):
    def __init__(self):
        super().__init__(3, 3)
        self.apply(init_weights)


@on_ranks("cpu")
@pytest.mark.parametrize(("name", "message"), [("WithArgument", "with arguments"), ("WithFunction", "sets bias")])
def test_an_initializer_that_shard_cannot_repeat_is_refused(device, group, name, message):
    with pytest.raises(ArgumentError, match=message):
        device.shard(on_meta(globals()[name]))

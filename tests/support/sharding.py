"""Sharded training runs that must equal one plain CPU process. Each `check_` function runs on every rank."""

from contextlib import nullcontext

import torch

from accelerators import unwrap

SCENARIOS = ("plain", "frozen", "lora", "recompute", "meta", "init", "bfloat16", "replicas")
STEPS, MICRO_BATCHES, ROWS, MAX_NORM = 3, 2, 12, 0.1
TOKENS = torch.randint(0, 37, (STEPS, MICRO_BATCHES, ROWS, 6), generator=torch.Generator().manual_seed(1))


def llama(seed=0, **config):
    """Tied embeddings, and sizes that neither 2, 3 nor 4 ranks all divide."""
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"vocab_size": 37, "hidden_size": 10, "intermediate_size": 13, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 6}
    with torch.random.fork_rng(devices=[], device_type="cpu"):
        torch.default_generator.manual_seed(seed)
        return LlamaForCausalLM(
            LlamaConfig(**sizes | heads | {"tie_word_embeddings": True, "initializer_range": 0.2} | config)
        )


def llama_on_meta(**config):
    with torch.device("meta"):
        return llama(**config)


def with_lora(model, seed=0):
    from peft import LoraConfig, get_peft_model

    with torch.random.fork_rng(devices=[], device_type="cpu"):
        torch.default_generator.manual_seed(seed)
        return get_peft_model(model, LoraConfig(r=3, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM"))


def train(model, device=None, rank=0, world_size=1, clip=None):
    """AdamW with decay groups, accumulation and clipping; with torch alone if there is no device. Returns the norms."""
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    groups = [
        {"params": [parameter for parameter in trained if parameter.dim() > 1], "weight_decay": 0.3},
        {"params": [parameter for parameter in trained if parameter.dim() <= 1], "weight_decay": 0.0},
    ]
    # With the default eps, AdamW would blow the rounding errors of tiny gradients up to whole steps.
    optimizer, norms = torch.optim.AdamW(groups, lr=0.02, eps=1e-3), []
    model.train()
    for step in TOKENS:
        for index, rows in enumerate(step):
            tokens = rows.chunk(world_size)[rank]
            tokens = device.to(tokens) if device else tokens
            with model.no_sync() if device and index < MICRO_BATCHES - 1 else nullcontext():
                (model(input_ids=tokens, labels=tokens).loss / MICRO_BATCHES).backward()
        if device:
            norms.append((clip or device.clip_grad_norm)(model, MAX_NORM))
            device.step(optimizer)
        else:
            norms.append(torch.nn.utils.clip_grad_norm_(model.parameters(), MAX_NORM))
            optimizer.step()
        optimizer.zero_grad()
    return [float(norm) for norm in norms]


def whole_state(device, group, model):
    """Rank 0's `full_state_dict`, on every rank."""
    state = device.full_state_dict(model)
    assert bool(state) == (group.rank == 0)
    return group.broadcast_object(state)


def assert_same_state(state, reference, tolerance=0.0):
    assert list(state) == list(reference.state_dict())
    torch.testing.assert_close(state, dict(reference.state_dict()), atol=tolerance, rtol=0)


def check_scenario(device, group, name, folder):
    """Train a small Llama in one of `SCENARIOS`. All ranks see the same `folder`, and "replicas" needs four."""
    # Each rank builds other weights, so the result shows that rank 0's were taken.
    reference, module, options = llama(), llama(seed=group.rank), {}
    if name == "frozen":
        for each in (reference, module):
            each.model.layers[0].requires_grad_(False)
            each.model.layers[1].mlp.up_proj.requires_grad_(False)
            each.model.embed_tokens.requires_grad_(False)
    elif name == "lora":
        reference, module = with_lora(reference), with_lora(module, seed=group.rank)
    elif name == "meta":
        if group.rank == 0:
            reference.save_pretrained(folder, max_shard_size="3KB")
        group.barrier()
        module, options = llama_on_meta(), {"weights": folder}
    elif name == "init":
        module = llama_on_meta()
    elif name != "plain":
        options = {"recompute": {"recompute": True}, "bfloat16": {"dtype": torch.bfloat16}, "replicas": {"replicas": 2}}
        options = options[name]

    model = device.shard(module, **options)
    if name == "init":
        reference.load_state_dict(whole_state(device, group, model))
    assert unwrap(model) is model.module is module
    assert [(key, each.dim(), each.requires_grad, each.dtype) for key, each in model.named_parameters()] == [
        (f"module.{key}", each.dim(), each.requires_grad, torch.float32) for key, each in reference.named_parameters()
    ]

    norms, expected = train(model, device, group.rank, group.world_size), train(reference)
    assert min(expected) > MAX_NORM, "Clipping must take effect."
    torch.testing.assert_close(norms, expected, atol=0, rtol=0.03 if name == "bfloat16" else 1e-4)
    # The weights move by up to 0.06.
    state = whole_state(device, group, model)
    assert_same_state(state, reference, 0.03 if name == "bfloat16" else 1e-4)
    if name == "bfloat16":
        error = (
            torch.cat([(state[key] - value).flatten() for key, value in reference.state_dict().items()]).abs().mean()
        )
        assert 1e-6 < error < 1e-3, "It must be near float32, and not be float32."


class Dot(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(2))

    def forward(self, vector):
        return (self.weight * vector).sum()


def check_small_parameter(device, group):
    """With more than two ranks, some hold no row of the parameter."""
    model = device.shard(Dot())
    optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
    model(device.to(torch.tensor([3.0, 4.0]))).backward()
    norm = device.clip_grad_norm(model, 1.0)
    device.step(optimizer)
    assert type(norm) is torch.Tensor
    torch.testing.assert_close(norm.cpu(), torch.tensor(5.0))
    torch.testing.assert_close(whole_state(device, group, model)["weight"], torch.tensor([0.4, 0.2]))

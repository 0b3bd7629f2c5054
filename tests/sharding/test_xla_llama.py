"""A stock Llama, sharded on torch_xla, against one CPU process."""

import pytest
import torch

from support.ranks import XLA_PRESETS, on_ranks
from support.sharding import (
    SCENARIOS,
    TOKENS,
    assert_same_state,
    check_scenario,
    check_small_parameter,
    llama,
    train,
    whole_state,
    with_lora,
)

pytestmark = pytest.mark.frameworks


@on_ranks("trn1-xla", full=XLA_PRESETS)
def test_a_llama_trains_as_one_process_with_one_graph_on_all_ranks(device, group, tmp_path):
    from accelerators.simulation.xla import record_graphs

    with record_graphs() as graphs:
        check_scenario(device, group, "plain", tmp_path)
    assert len(graphs.steps) >= len(TOKENS)
    assert group.all_gather_object(graphs.steps) == [graphs.steps] * group.world_size


@on_ranks(full=XLA_PRESETS)
@pytest.mark.parametrize("name", [name for name in SCENARIOS if name not in ("plain", "replicas")])
def test_scenario(device, group, name, tmp_path):
    check_scenario(device, group, name, tmp_path)


@on_ranks(full=XLA_PRESETS, world_size=4)
def test_two_replicas_of_two_shards(device, group, tmp_path):
    check_scenario(device, group, "replicas", tmp_path)


@on_ranks(full=XLA_PRESETS, world_size=4)
def test_a_parameter_smaller_than_the_world(device, group):
    check_small_parameter(device, group)


@on_ranks(full="trn1-xla")
def test_torchs_own_clipping(device, group):
    reference, model = llama(), device.shard(llama())

    def clip(model, max_norm):
        return torch.nn.utils.clip_grad_norm_(model.parameters(), max_norm)

    norms = train(model, device, group.rank, group.world_size, clip)
    assert norms == pytest.approx(train(reference), rel=1e-4)
    assert_same_state(whole_state(device, group, model), reference, 1e-4)


@on_ranks(full=XLA_PRESETS)
def test_generate_through_peft_when_the_ranks_stop_at_different_lengths(device, group):
    reference = with_lora(llama(num_hidden_layers=1)).eval()
    model = device.shard(with_lora(llama(num_hidden_layers=1))).eval()
    prompt = TOKENS[0, 0, group.rank : group.rank + 1]
    options = {"max_new_tokens": 2 + group.rank, "do_sample": False, "eos_token_id": None, "pad_token_id": 0}
    generated = model.module.generate(input_ids=device.to(prompt), **options)
    assert generated.tolist() == reference.generate(input_ids=prompt, **options).tolist()

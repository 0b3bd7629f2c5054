"""Both presets on two ranks: plain torch code going wrong on them, and the plugin getting it right."""

from pathlib import Path

import pytest

from support.hpu import FP32_LIST, PRESETS, checks_in, simulate

PLAIN, DEVICE = (Path(__file__).with_name(f"{name}_checks.py") for name in ("plain", "device"))
COMMON = {"PYTHONPATH": Path(__file__).parents[1], "PT_HPU_WEIGHT_SHARING": 0}


@pytest.fixture(scope="module", params=PRESETS)
def plain_failures(request, tmp_path_factory):
    ops = tmp_path_factory.mktemp("lists") / "fp32.txt"
    ops.write_bytes(b"exp\nlog\r\nsoftmax\n")
    env = COMMON | {"HLS_MODULE_ID": 3, "HABANA_VISIBLE_MODULES": 3, FP32_LIST: ops}
    return simulate(request.param, PLAIN, env, env)


@pytest.fixture(scope="module", params=PRESETS)
def device_failures(request):
    return simulate(request.param, DEVICE, *(COMMON | {"HABANA_VISIBLE_MODULES": module} for module in (6, 2)))


@pytest.mark.parametrize("check", checks_in(PLAIN))
def test_plain_torch(plain_failures, check):
    for failures in plain_failures:
        assert failures[check] is None, failures[check]


@pytest.mark.parametrize("check", checks_in(DEVICE))
def test_device(device_failures, check):
    for failures in device_failures:
        assert failures[check] is None, failures[check]


@pytest.mark.frameworks
def test_gpt2_trains_in_bfloat16_with_tied_weights():
    script = """
        import json, torch
        from transformers import GPT2Config, GPT2LMHeadModel
        from accelerators import get_device

        device = get_device()
        with device.init_process_group() as group:
            device.manual_seed(group.rank)
            gpt = device.to(GPT2LMHeadModel(GPT2Config(vocab_size=50, n_positions=8, n_embd=16, n_layer=1, n_head=2)))
            model, tokens, losses = device.data_parallel(gpt), device.to(torch.randint(50, (2, 8))), []
            optimizer = torch.optim.AdamW(model.parameters(), 0.01)
            for _ in range(8):
                with device.autocast():
                    output = model(input_ids=tokens, labels=tokens)
                output.loss.backward()
                device.step(optimizer)
                optimizer.zero_grad()
                losses.append(group.all_reduce(output.loss, "mean").item())
            tied = gpt.lm_head.weight is gpt.transformer.wte.weight
            print(json.dumps([losses, str(output.logits.dtype), tied, gpt.lm_head.weight.tolist()]))
    """
    first, second = simulate("gaudi2-lazy", script, {}, {})
    losses, dtype, tied, _ = first
    assert first == second
    assert (dtype, tied) == ("torch.bfloat16", True)
    assert losses[-1] < losses[0] - 0.5

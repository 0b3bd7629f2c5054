"""`create_accelerator(shard=...)` against one plain process, with a stock Llama."""

import math

import pytest
import torch
from torch.testing import assert_close
from torch.utils.data import DataLoader

from accelerators import ArgumentError, UnsupportedError, is_sharded
from support.accelerate import accelerate_job, accelerate_jobs, fresh_accelerator, on_accelerate_ranks
from support.sharding import MAX_NORM, MICRO_BATCHES, ROWS, STEPS, TOKENS, assert_same_state, llama
from support.tiny_models import Bigram

pytestmark = pytest.mark.frameworks


def optimizer_and_scheduler(model):
    groups = [
        {"params": [each for each in model.parameters() if each.dim() > 1], "weight_decay": 0.3},
        {"params": [each for each in model.parameters() if each.dim() <= 1], "weight_decay": 0.0, "lr": 0.01},
    ]
    optimizer = torch.optim.AdamW(groups, lr=0.02, eps=1e-3)
    return optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)


def by_hand(steps=STEPS):
    model, norms = llama(), []
    optimizer, scheduler = optimizer_and_scheduler(model)
    for step in TOKENS[:steps]:
        for tokens in step:
            (model(input_ids=tokens, labels=tokens).loss / MICRO_BATCHES).backward()
        norms.append(torch.nn.utils.clip_grad_norm_(model.parameters(), MAX_NORM).item())
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
    return model, norms


class Run:
    """The usual loop, with an optimizer that is built before `prepare`."""

    def __init__(self, module, shard):
        options = {"gradient_accumulation_steps": MICRO_BATCHES, "step_scheduler_with_optimizer": False}
        self.accelerator = fresh_accelerator(shard=shard, **options)
        loader = DataLoader(TOKENS.flatten(0, 2), batch_size=ROWS // self.accelerator.num_processes)
        optimizer, scheduler = optimizer_and_scheduler(module)
        prepared = self.accelerator.prepare(module, optimizer, loader, scheduler)
        self.model, self.optimizer, self.loader, self.scheduler = prepared

    def train(self, first, last):
        accelerator, norms = self.accelerator, []
        for tokens in accelerator.skip_first_batches(self.loader, first * MICRO_BATCHES):
            with accelerator.accumulate(self.model):
                accelerator.backward(self.model(input_ids=tokens, labels=tokens).loss)
                if accelerator.sync_gradients:
                    norms.append(accelerator.clip_grad_norm_(self.model.parameters(), MAX_NORM))
                self.optimizer.step()
                self.optimizer.zero_grad()
            if accelerator.sync_gradients:
                self.scheduler.step()
                if len(norms) == last - first:
                    break
        return norms

    def assert_weights(self, group, reference):
        assert_same_state(group.broadcast_object(self.accelerator.get_state_dict(self.model)), reference, 1e-4)


def held(tensors):
    return sum(getattr(each, "to_local", each.detach)().numel() for each in tensors)


def check_llama(group, tmp_path):
    from transformers import AutoModelForCausalLM

    reference, expected = by_hand()
    run = Run(llama(seed=group.rank), shard=True)
    accelerator, model, norms = run.accelerator, run.model, run.train(0, STEPS)
    assert {type(norm) for norm in norms} == {torch.Tensor}
    assert min(expected) > MAX_NORM
    assert_close([norm.item() for norm in norms], expected, atol=0, rtol=1e-4)
    run.assert_weights(group, reference)
    assert bool(accelerator.get_state_dict(model)) == accelerator.is_main_process

    whole = held(reference.parameters())
    assert held(model.parameters()) < 0.55 * whole
    assert held(state["exp_avg"] for state in run.optimizer.state.values()) < 0.55 * whole

    model.eval()
    rows = TOKENS[0, 0, :7]
    with torch.no_grad():
        loader = accelerator.prepare(DataLoader(rows, batch_size=2))
        logits = torch.cat([accelerator.gather_for_metrics(model(batch).logits).cpu() for batch in loader])
        assert_close(logits, reference(rows).logits, atol=1e-3, rtol=0)
    prompt, options = rows[group.rank, None], {"max_new_tokens": 2, "do_sample": False, "pad_token_id": 0}
    for each in (model, accelerator.unwrap_model(model)):
        assert each.generate(group.device.to(prompt), **options).cpu().equal(reference.generate(prompt, **options))

    accelerator.save_model(model, tmp_path, max_shard_size="3KB")
    opened = AutoModelForCausalLM.from_pretrained(tmp_path)
    assert opened.config.architectures == ["LlamaForCausalLM"]
    assert_same_state(opened.state_dict(), reference, 1e-4)

    # The recipe of Accelerate's manual.
    how = {"is_main_process": accelerator.is_main_process, "save_function": accelerator.save}
    accelerator.unwrap_model(model).save_pretrained(
        tmp_path / "own", state_dict=accelerator.get_state_dict(model), **how
    )
    accelerator.wait_for_everyone()
    assert_same_state(AutoModelForCausalLM.from_pretrained(tmp_path / "own").state_dict(), reference, 1e-4)


@pytest.mark.parametrize(
    "job",
    accelerate_jobs(
        "cpu", "gaudi3-eager", "trn1-xla", full=["trn2-native", "tpu-v4-xla"], floor=["cpu", "trn2-native"]
    ),
)
def test_a_sharded_llama_trains_evaluates_generates_and_saves_as_one_process(job, tmp_path):
    job.run(check_llama, tmp_path=tmp_path)


def save_after_one_step(folder, shard):
    run = Run(llama(), shard)
    run.accelerator.save_state(folder)  # To be overwritten.
    run.train(0, 1)
    run.accelerator.save_state(folder)


def resume_after_one_step(group, folder, shard):
    run = Run(llama(seed=5), shard)
    run.accelerator.load_state(folder)
    run.train(1, STEPS)
    run.assert_weights(group, by_hand()[0])


@pytest.mark.parametrize(
    "job", accelerate_jobs("cpu", "gaudi3-eager", full=["trn1-xla", "trn2-native"], floor=["cpu", "trn2-native"])
)
@pytest.mark.parametrize("sharded", [True, False], ids=["sharded", "whole"])
def test_a_state_resumes_on_another_device_world_size_and_layout(job, sharded, tmp_path):
    alone = accelerate_job("cpu", 1)
    job.run(save_after_one_step, folder=tmp_path / "two", shard=sharded)
    alone.run(resume_after_one_step, folder=tmp_path / "two", shard=not sharded)
    alone.run(save_after_one_step, folder=tmp_path / "one", shard=sharded)
    job.run(resume_after_one_step, folder=tmp_path / "one", shard=True)


@pytest.mark.floor
@on_accelerate_ranks("cpu", full=["gaudi3-eager", "trn1-xla"])
@pytest.mark.parametrize("how", ["torch", "init_empty_weights"])
def test_a_model_on_meta_takes_its_weights_from_a_folder(group, how, tmp_path):
    from accelerate import init_empty_weights

    with group.main_first():
        if group.is_main:
            llama().save_pretrained(tmp_path)
    with torch.device("meta") if how == "torch" else init_empty_weights():
        module = llama()
    run = Run(module, shard={"weights": tmp_path, "recompute": True})
    run.train(0, STEPS)
    run.assert_weights(group, by_hand()[0])
    assert held(run.model.parameters()) < 0.55 * held(llama().parameters())
    assert not run.model.module.model.rotary_emb.original_inv_freq.is_meta

    teacher = run.accelerator.prepare_model(llama(seed=3).requires_grad_(False), evaluation_mode=True)
    assert is_sharded(teacher)
    assert_same_state(group.broadcast_object(run.accelerator.get_state_dict(teacher)), llama(seed=3))


def step_bigram(model, optimizer, tokens, backward, clip):
    backward(model(tokens))
    norm = clip(model.parameters())
    optimizer.step()
    optimizer.zero_grad()
    return norm


@on_accelerate_ranks("cpu", full=["gaudi3-eager", "trn1-xla"])
@pytest.mark.parametrize("clipping", ["value", 1, math.inf])
@pytest.mark.parametrize("order", ["optimizer first", "optimizer last"])
def test_an_optimizer_with_state_follows_its_model_under_every_kind_of_clipping(group, clipping, order):
    def clipper(owner):
        if clipping == "value":
            return lambda parameters: owner.clip_grad_value_(parameters, 0.05)
        return lambda parameters: owner.clip_grad_norm_(parameters, 0.05, clipping).item()

    tokens, pairs = TOKENS[0, 0] % 16, []
    for model in (Bigram(), Bigram()):
        pairs.append((model, torch.optim.SGD(model.parameters(), lr=0.5, momentum=0.9)))
        step_bigram(*pairs[-1], tokens, torch.Tensor.backward, list)
    expected = step_bigram(*pairs[0], tokens, torch.Tensor.backward, clipper(torch.nn.utils))

    accelerator, (model, optimizer) = fresh_accelerator(shard=True), pairs[1]
    if order == "optimizer first":
        optimizer, model = accelerator.prepare(optimizer), accelerator.prepare(model)
    else:
        model, optimizer = accelerator.prepare(model), accelerator.prepare(optimizer)
    assert accelerator.prepare(model) is model
    own = group.device.to(tokens.chunk(2)[group.rank])
    assert step_bigram(model, optimizer, own, accelerator.backward, clipper(accelerator)) == pytest.approx(expected)
    assert_same_state(group.broadcast_object(accelerator.get_state_dict(model)), pairs[0][0], 1e-6)


@on_accelerate_ranks("cpu", full=["gaudi3-eager"])
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_mixed_precision_reaches_a_sharded_model_and_an_overflow_stops_every_rank(group, precision):
    from accelerate import GradScalerKwargs

    accelerator = fresh_accelerator(shard=True, mixed_precision=precision, kwargs_handlers=[GradScalerKwargs(4.0)])
    layer, seen = torch.nn.Linear(2, 2, bias=False), []
    layer.register_forward_hook(lambda _, __, output: seen.append(output.dtype))
    module = torch.nn.Sequential(layer)
    model, optimizer = accelerator.prepare(module, torch.optim.SGD(module.parameters(), lr=0.1))
    data = group.device.to(torch.ones(1, 2))
    for factor in (math.inf, 1.0) if precision == "fp16" else (1.0,):
        # Only the weight's first row overflows, which is rank 0's shard.
        accelerator.backward((model(data) * group.device.to(torch.tensor([factor, 1.0]))).sum())
        optimizer.step()
        optimizer.zero_grad()
        assert accelerator.optimizer_step_was_skipped == (factor == math.inf)
    accelerator.unwrap_model(model, keep_fp32_wrapper=False)(data)
    assert (seen[0], seen[-1]) == ({"bf16": torch.bfloat16, "fp16": torch.float16}[precision], torch.float32)


@on_accelerate_ranks(full=["cpu", "gaudi3-eager", "trn1-xla"])
@pytest.mark.parametrize("how", ["compiled", "by the script", "moved first", "Adagrad on meta"])
def test_other_ways_to_arrive_at_a_sharded_model(device, group, how, tmp_path):
    accelerator = fresh_accelerator(
        shard={"weights": tmp_path / "file"} if "meta" in how else how != "by the script",
        dynamo_backend="eager" if how == "compiled" else None,
    )
    reference, module = Bigram(), Bigram()
    accelerator.save(reference.state_dict(), tmp_path / "file")
    group.barrier()
    if "meta" in how:
        module.to("meta")
        module.head.weight = module.embedding.weight
    module = {"by the script": device.shard, "moved first": device.to}.get(how, lambda same: same)(module)
    optimizers = [torch.optim.Adagrad(each.parameters(), initial_accumulator_value=0.5) for each in (reference, module)]
    model, optimizer = accelerator.prepare(module, optimizers[1])
    tokens = TOKENS[0, 0] % 16
    step_bigram(reference, optimizers[0], tokens, torch.Tensor.backward, list)
    step_bigram(model, optimizer, device.to(tokens.chunk(2)[group.rank]), accelerator.backward, list)
    assert is_sharded(accelerator.unwrap_model(model).hidden.weight)
    assert_same_state(group.broadcast_object(accelerator.get_state_dict(model)), reference, 1e-6)


@on_accelerate_ranks("cpu")
def test_parameters_outside_the_models_are_saved_with_the_shards(group, tmp_path):
    def start(value):
        accelerator, module, scale = fresh_accelerator(shard=True), Bigram(), torch.nn.Parameter(torch.tensor(value))
        accelerator.prepare(module, torch.optim.Adagrad([*module.parameters(), scale]))
        return accelerator, scale

    start(2.0)[0].save_state(tmp_path)
    accelerator, scale = start(0.0)
    accelerator.load_state(tmp_path)
    assert scale.item() == 2


@on_accelerate_ranks("cpu")
def test_what_cannot_work_with_sharding_is_refused(group):
    from accelerate.local_sgd import LocalSGD

    for shard, message in (
        ("full_shard", "must be True, False or a dict"),
        ({"block": torch.nn.Linear}, "no option 'block'. It takes blocks, "),
        ({"mesh": group.mesh(data=1, tensor=2)["data"]}, "leaves out some ranks"),
    ):
        with pytest.raises(ArgumentError, match=message):
            fresh_accelerator(shard=shard)
    with pytest.raises(ArgumentError, match=r"fsdp_plugin is set.* shard=True"):
        fresh_accelerator(fsdp_plugin=object())
    with pytest.warns(UserWarning, match="not on meta, so it keeps its values"):
        fresh_accelerator(shard={"weights": "unread"}).prepare_model(Bigram(), evaluation_mode=True)
    accelerator = fresh_accelerator(shard=True)
    own_kernels, model = type("FusedAdam", (torch.optim.Adam,), {"__module__": "apex.optimizers"}), Bigram()
    model, optimizer = accelerator.prepare(model, own_kernels(model.parameters()))
    with pytest.raises(ArgumentError, match="apex's FusedAdam has kernels of its own"):
        optimizer.step()
    accelerator = fresh_accelerator(shard=True)
    with pytest.raises(ArgumentError, match="Drop LocalSGD"):
        LocalSGD(accelerator, accelerator.prepare(Bigram()), local_sgd_steps=2)
    with (
        pytest.raises(ArgumentError, match="Keep even_batches=True"),
        accelerator.join_uneven_inputs([accelerator.prepare(Bigram())], even_batches=False),
    ):
        pass


@on_accelerate_ranks("gaudi2-lazy")
def test_a_device_that_cannot_shard_refuses_at_once():
    with pytest.raises(UnsupportedError, match="PT_HPU_LAZY_MODE=0"):
        fresh_accelerator(shard=True)

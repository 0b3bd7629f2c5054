"""`DeviceArguments(shard=...)` on two ranks, against the stock trainer in one CPU process."""

import signal
from unittest import mock

import pytest
import torch

from accelerators import is_sharded
from support.sharding import whole_state, with_lora
from support.trainers import (
    ALONE,
    MARKS,
    QUIET,
    TOKENS,
    assert_like_reference,
    assert_same_weights,
    build,
    history,
    llama,
    llama_on_meta,
    reference,
    rows,
    saved_weights,
    trainer_jobs,
)

pytestmark = MARKS
SAVING = {"save_strategy": "steps", "save_steps": 2}
WIDER = ("trn2-native", "tpu-v4-xla")
eager_in_ci = pytest.mark.parametrize("job", trainer_jobs("cpu", "gaudi3-eager", full=("trn1-xla", *WIDER)))
on_demand = pytest.mark.parametrize("job", trainer_jobs(full=("cpu", "gaudi3-eager", "trn1-xla")))


@pytest.fixture(scope="module", params=trainer_jobs("cpu", "gaudi3-eager", "trn1-xla", full=WIDER))
def job(request):
    return request.param


def held(tensors):
    return sum((each.to_local() if hasattr(each, "to_local") else each).numel() for each in tensors)


def train(device, group, folder):
    model = llama(seed=group.rank)
    size = held(model.parameters())
    trainer = build(folder, model, world_size=2, shard=True, gradient_checkpointing=True, **SAVING)
    assert {each.device.type for each in model.parameters()} == {"cpu"}
    trainer.train()
    predicted = trainer.predict(rows(7))
    trainer.save_model()
    moments = [state["exp_avg"] for state in trainer.optimizer.state.values()]
    assert {each.device.type for each in (*model.parameters(), *moments)} == {device.device_type}
    return {
        "shares": [held(model.parameters()) / size, held(moments) / size],
        "weights": saved_weights(folder),
        "history": history(trainer),
        "logits": torch.tensor(predicted.predictions),
        "labels": torch.tensor(predicted.label_ids),
        "folder": folder,
    }


@pytest.fixture(scope="module")
def trained(job, tmp_path_factory):
    return job.run(train, folder=tmp_path_factory.mktemp("sharded"))


def test_training_evaluation_and_the_saved_model_match_one_process(trained, tmp_path_factory):
    for report in trained:
        assert_like_reference(report, reference(tmp_path_factory))


def test_a_rank_holds_half_of_the_weights_and_of_the_optimizer(trained):
    assert all(0.45 < share < 0.55 for report in trained for share in report["shares"])


def resume_alone(folder, checkpoint, stock):
    # An older stock trainer takes the checkpoint's batch size, whatever its arguments say.
    sizes = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 4} if stock else {}
    trainer = build(folder, llama(seed=7), world_size=1, stock=stock, **sizes)
    trainer.train(str(checkpoint))
    return dict(trainer.model.state_dict())


@pytest.mark.parametrize("stock", [False, True], ids=["ours", "stock"])
def test_a_sharded_checkpoint_resumes_in_one_unsharded_process(trained, stock, tmp_path):
    checkpoint = trained[0]["folder"] / "checkpoint-2"
    (weights,) = ALONE.run(resume_alone, folder=tmp_path, checkpoint=checkpoint, stock=stock)
    assert_same_weights(weights, trained[0]["weights"])


def resume_sharded(device, group, folder, checkpoint):
    trainer = build(folder, llama_on_meta(), world_size=2, shard=True)
    trainer.train(str(checkpoint))
    return whole_state(device, group, trainer.model)


@eager_in_ci
def test_the_stock_trainers_checkpoint_resumes_into_a_sharded_model_on_meta(job, tmp_path, tmp_path_factory):
    expected = reference(tmp_path_factory)
    first, _ = job.run(resume_sharded, folder=tmp_path, checkpoint=expected["folder"] / "checkpoint-4")
    assert_same_weights(first, expected["weights"])


def keep_the_best(device, group, folder, lora=False):
    """The loss falls, so the first step is the best where a greater one counts as better."""
    best = {"load_best_model_at_end": True, "metric_for_best_model": "loss", "greater_is_better": True}
    steps = {"max_steps": 2, "eval_strategy": "steps", "eval_steps": 1, "save_strategy": "steps", "save_steps": 1}
    model = with_lora(llama()) if lora else llama()
    data = {"train_dataset": rows(8), "eval_dataset": rows(8)}
    trainer = build(folder, model, world_size=2, shard=True, trainer_options=data, **best, **steps)
    trainer.train()
    first, second = (entry["eval_loss"] for entry in trainer.state.log_history if "eval_loss" in entry)
    assert first > second + 1e-3
    assert trainer.evaluate()["eval_loss"] == pytest.approx(first, abs=1e-6)


@eager_in_ci
def test_the_best_model_is_loaded_into_the_shards(job, tmp_path):
    job.run(keep_the_best, folder=tmp_path)


def generate(group, folder):
    from transformers import Seq2SeqTrainer, Seq2SeqTrainingArguments

    from accelerators.integrations.transformers import on_device

    options = {"predict_with_generate": True, "generation_max_length": 8, "per_device_eval_batch_size": 2}
    args = on_device(Seq2SeqTrainingArguments)(str(folder), shard={"blocks": "LlamaDecoderLayer"}, **options, **QUIET)
    trainer = on_device(Seq2SeqTrainer)(llama(pad_token_id=0), args)
    predicted = trainer.predict([{"input_ids": row} for row in TOKENS[:4]])
    assert is_sharded(trainer.model)
    assert predicted.predictions[:, :8].tolist() == llama(pad_token_id=0).generate(TOKENS[:4], max_length=8).tolist()


@eager_in_ci
def test_a_sharded_model_generates_before_any_training(job, tmp_path):
    job.run(generate, folder=tmp_path)


def train_lora(folder, world_size, checkpoint=None, **options):
    from peft import PeftModel

    trainer = build(folder, with_lora(llama()), world_size=world_size, gradient_checkpointing=True, **SAVING, **options)
    trainer.train(checkpoint)
    trainer.save_model()
    return dict(PeftModel.from_pretrained(llama(), folder).state_dict())


@pytest.mark.parametrize("job", trainer_jobs("gaudi3-eager", full=("cpu", "trn1-xla"), floor=False))
def test_lora_trains_saves_resumes_and_keeps_the_best(job, tmp_path):
    (expected,) = ALONE.run(train_lora, folder=tmp_path / "stock", world_size=1, stock=True)
    for checkpoint in (None, str(tmp_path / "ours/checkpoint-4")):
        weights, _ = job.run(train_lora, folder=tmp_path / "ours", world_size=2, checkpoint=checkpoint, shard=True)
        assert_same_weights(weights, expected)
    job.run(keep_the_best, folder=tmp_path / "best", lora=True)


def start_otherwise(device, group, folder, way):
    model, shard, parts = llama(), True, {}
    if way == "weights":
        if group.is_main:
            model.save_pretrained(folder / "start")
        group.barrier()
        model, shard = llama_on_meta(), {"weights": folder / "start", "recompute": True}
        shard["blocks"] = lambda module: type(module).__name__ == "LlamaDecoderLayer"
    elif way == "model_init":
        parts = {"model": None, "model_init": lambda: llama()}
    elif way == "optimizer":
        groups = [[each for each in model.parameters() if (each.dim() > 1) == decays] for decays in (True, False)]
        groups = [{"params": groups[0], "weight_decay": 0.3}, {"params": groups[1], "weight_decay": 0}]
        parts = {"optimizers": (torch.optim.AdamW(groups, lr=0.02, eps=1e-3), None)}
    elif way == "by_hand":
        model, shard = device.shard(model).module, False
    trainer = build(folder, model, world_size=2, shard=shard, trainer_options=parts, **SAVING)
    trainer.evaluate()
    trainer.train()
    trainer.save_model()
    assert is_sharded(trainer.model)
    return saved_weights(folder)


@on_demand
@pytest.mark.parametrize("way", ["weights", "model_init", "optimizer", "by_hand"])
def test_other_ways_to_start_reach_the_same_weights(job, way, tmp_path, tmp_path_factory):
    weights, _ = job.run(start_otherwise, folder=tmp_path, way=way)
    assert_same_weights(weights, reference(tmp_path_factory)["weights"])


def train_in_half_precision(group, folder, options):
    trainer = build(folder, world_size=2, **SAVING, **options)
    trainer.train()
    trainer.save_model()
    group.barrier()
    whole = saved_weights(folder)
    trainer = build(folder, world_size=2, **options)
    trainer.train(str(folder / "checkpoint-4"))
    trainer.save_model(folder / "resumed")
    group.barrier()
    assert_same_weights(saved_weights(folder / "resumed"), whole)
    return whole


@on_demand
@pytest.mark.parametrize("options", [{"shard": True, "bf16": True}, {"shard": '{"dtype": "bf16"}'}], ids=str)
def test_half_precision_stays_near_float32_and_resumes(job, options, tmp_path, tmp_path_factory):
    weights, _ = job.run(train_in_half_precision, folder=tmp_path, options=options)
    expected = reference(tmp_path_factory)["weights"]
    error = torch.cat([(weights[name] - value).flatten() for name, value in expected.items()]).abs().mean()
    assert 1e-6 < error < 2e-3


def train_twice(folder, world_size, **options):
    trainer = build(folder, world_size=world_size, max_steps=2, lr_scheduler_type="constant", **options)
    trainer.evaluate()
    trainer.train()
    trainer.train()
    trainer.save_model()
    trainer.accelerator.wait_for_everyone()
    return saved_weights(folder)


@pytest.mark.parametrize("job", trainer_jobs(full=("cpu",)))
@pytest.mark.parametrize("shard", [False, True])
@pytest.mark.parametrize("options", [{}, {"torch_compile_backend": "eager"}], ids=["plain", "compiled"])
def test_a_second_call_of_train_goes_on_as_in_one_process(job, shard, options, tmp_path):
    (expected,) = ALONE.run(train_twice, folder=tmp_path / "stock", world_size=1, stock=True)
    weights, _ = job.run(train_twice, folder=tmp_path / "ours", world_size=2, shard=shard, **options)
    assert_same_weights(weights, expected)


@pytest.mark.parametrize("job", trainer_jobs(full=("cpu",)))
@pytest.mark.parametrize("shard", [False, True])
def test_float16_trains_and_resumes_with_its_scaler(job, shard, tmp_path):
    weights, _ = job.run(train_in_half_precision, folder=tmp_path, options={"shard": shard, "fp16": True})
    moved = max((weights[name] - value).abs().max() for name, value in llama().state_dict().items())
    assert 1e-3 < moved < 0.1


def resume_lora(device, group, folder):
    ends = []
    for checkpoint in (None, str(folder / "checkpoint-2")):
        trainer = build(folder, with_lora(llama()), world_size=2, shard=True, max_steps=3, **SAVING)
        trainer.train(checkpoint)
        ends.append(whole_state(device, group, trainer.model))
    assert_same_weights(*ends)


@pytest.mark.parametrize("job", trainer_jobs("trn2-native", floor=False))
def test_lora_resumes_on_a_device_that_safetensors_does_not_know(job, tmp_path):
    job.run(resume_lora, folder=tmp_path)


def preempt_one_rank(device, group, folder, shard):
    from transformers import TrainerCallback

    class Preempt(TrainerCallback):
        def on_optimizer_step(self, args, state, control, **_):
            if (state.global_step, group.rank) == (1, 1):
                with mock.patch("threading.Timer", lambda seconds, then: mock.Mock(start=then)):
                    signal.raise_signal(signal.SIGTERM)

    handler, options = signal.getsignal(signal.SIGTERM), {"world_size": 2, "shard": shard}
    trainer = build(folder, enable_jit_checkpoint=True, trainer_options={"callbacks": [Preempt()]}, **options)
    assert trainer.train().global_step == 2 and signal.getsignal(signal.SIGTERM) == handler
    assert [path.name for path in folder.iterdir()] == ["checkpoint-2"] and not list(folder.rglob("*incomplete*"))
    (trainer := build(folder, llama(seed=7), **options)).train(True)
    return whole_state(device, group, trainer.model)


@pytest.mark.parametrize("job", trainer_jobs("cpu", floor=False))
@pytest.mark.parametrize("shard", [False, True])
def test_a_jit_checkpoint_stops_all_ranks_at_one_step(job, shard, tmp_path, tmp_path_factory):
    first, _ = job.run(preempt_one_rank, folder=tmp_path, shard=shard)
    assert_same_weights(first, reference(tmp_path_factory)["weights"])


def train_with_adafactor(folder, world_size, stock=False, **options):
    trainer = build(folder, world_size=world_size, stock=stock, optim="adafactor", max_steps=3, **SAVING, **options)
    trainer.train(str(folder / "checkpoint-2") if (folder / "checkpoint-2").exists() else None)
    trainer.save_model()
    return saved_weights(folder)


@pytest.mark.parametrize("job", trainer_jobs("cpu", full=("trn1-xla",)))
def test_adafactor_trains_and_resumes_as_in_one_process(job, tmp_path):
    (expected,) = ALONE.run(train_with_adafactor, folder=tmp_path / "stock", world_size=1, stock=True)
    for _ in ("unbroken", "resumed"):
        assert_same_weights(
            job.run(train_with_adafactor, folder=tmp_path / "ours", world_size=2, shard=True)[0], expected
        )


class NestingAdamW(torch.optim.AdamW):
    """Its state dict has each parameter's state one dict deeper, as that of bitsandbytes does."""

    def state_dict(self):
        packed = super().state_dict()
        return packed | {"state": {number: {"inner": state} for number, state in packed["state"].items()}}

    def load_state_dict(self, packed):
        super().load_state_dict(packed | {"state": {number: each["inner"] for number, each in packed["state"].items()}})


def resume_nested_state(device, group, folder):
    ends, parts = [], {"optimizer_cls_and_kwargs": (NestingAdamW, {"lr": 0.02, "eps": 1e-3})}
    for checkpoint in (None, str(folder / "checkpoint-2")):
        trainer = build(folder, world_size=2, shard=True, max_steps=3, trainer_options=parts, **SAVING)
        trainer.train(checkpoint)
        assert all(is_sharded(state["exp_avg"]) for state in trainer.optimizer.state.values())
        ends.append(whole_state(device, group, trainer.model))
    assert_same_weights(*ends)


@pytest.mark.parametrize("job", trainer_jobs("cpu"))
def test_optimizer_state_in_nested_dicts_is_saved_whole_and_resumes_sharded(job, tmp_path):
    job.run(resume_nested_state, folder=tmp_path)

"""`DeviceTrainer` on two ranks with a whole model each, against the stock trainer in one CPU process."""

import copy
import dataclasses
import json

import pytest
import torch

from accelerators import ArgumentError, RendezvousError
from support.tiny_models import TOKENS, Bigram, labelled, tiny_gpt2, weights_of
from support.trainers import (
    MARKS,
    assert_like_reference,
    assert_same_weights,
    build,
    history,
    llama,
    reference,
    rows,
    saved_weights,
    trainer_jobs,
)

pytestmark = MARKS
eager_in_ci = pytest.mark.parametrize("job", trainer_jobs("cpu", "gaudi3-eager", full=("trn1-xla", "trn2-native")))


@pytest.fixture(
    scope="module",
    params=trainer_jobs("cpu", "gaudi3-eager", "trn1-xla", full=("gaudi2-lazy", "trn2-native", "tpu-v4-xla")),
)
def job(request):
    return request.param


def train(device, group, monkeypatch, folder):
    from transformers import AutoModelForCausalLM, TrainerCallback

    class Recorder(TrainerCallback):
        def on_substep_end(self, *args, **kwargs):
            events.append("substep")

        def on_optimizer_step(self, *args, **kwargs):
            events.append("updated")

    with group.main_first():
        if group.is_main:
            llama().save_pretrained(folder / "start")
    # Loading also turns Hub kernels on, which train() then chooses again for the model's device.
    model, events, mark_step = AutoModelForCausalLM.from_pretrained(folder / "start"), [], device.mark_step
    upkeep = {"eval_strategy": "steps", "eval_steps": 5, "save_strategy": "steps", "save_steps": 5}
    trainer = build(folder, model, world_size=2, load_best_model_at_end=True, **upkeep)
    trainer.add_callback(Recorder())
    trainer.evaluate()  # Afterwards Accelerate takes the model for prepared, and would not share its gradients.
    monkeypatch.setattr(device, "mark_step", lambda: events.append("mark") or mark_step())
    trainer.train()
    predicted = trainer.predict(rows(7))
    if group.is_main:
        trainer.save_model()
    assert (trainer.args.process_index, trainer.args.world_size) == (group.rank, 2)
    assert {trainer.args.device.type, *(each.device.type for each in model.parameters())} == {device.device_type}
    assert model.lm_head.weight is model.model.embed_tokens.weight
    group.barrier()
    return {
        "events": " ".join(events),
        "weights": {name: value.cpu() for name, value in model.state_dict().items()},
        "history": history(trainer),
        "logits": torch.tensor(predicted.predictions),
        "labels": torch.tensor(predicted.label_ids),
        "saved": saved_weights(folder),
    }


@pytest.fixture(scope="module")
def trained(job, tmp_path_factory):
    return job.run(train, folder=tmp_path_factory.mktemp("trained"))


def test_accumulated_and_clipped_training_and_evaluation_match_one_process(trained, tmp_path_factory):
    for report in trained:
        assert_like_reference(report, reference(tmp_path_factory))


def test_micro_batches_and_updates_end_in_a_mark(trained):
    assert trained[0]["events"].count("mark substep") == trained[0]["events"].count("mark updated") == 5


def test_the_saved_model_loads_as_a_pretrained_one(trained):
    torch.testing.assert_close(trained[1]["saved"], trained[1]["weights"], rtol=0, atol=0)


def resume_with_dropout(device, folder):
    def run(name, checkpoint=None):
        model = tiny_gpt2(dropout=0.3)
        model.transformer.h[0].mlp.c_fc.register_forward_hook(lambda _, __, out: passes.append(out.dtype))
        steps = {"max_steps": 4, "gradient_accumulation_steps": 1, "save_strategy": "steps", "save_steps": 1}
        data = {"train_dataset": [labelled(row) for row in range(8)]}
        options = {"bf16": True, "gradient_checkpointing": True, "trainer_options": data}
        build(folder / name, model, world_size=2, **steps, **options).train(checkpoint and folder / checkpoint)
        return weights_of(model)

    passes = []
    whole = run("whole")
    assert passes == [torch.bfloat16] * 8, "Each step computes and recomputes in bfloat16."
    torch.testing.assert_close(run("between", "whole/checkpoint-2"), whole)
    torch.testing.assert_close(run("within", "whole/checkpoint-3"), whole)
    assert build(folder, world_size=2).accelerator.mixed_precision == "no"


def test_a_resumed_run_repeats_the_unbroken_one(job, tmp_path):
    job.run(resume_with_dropout, folder=tmp_path)


def resume(group, folder, checkpoint):
    trainer = build(folder, world_size=2)
    trainer.train(str(checkpoint))
    return {name: value.cpu() for name, value in trainer.model.state_dict().items()}


@eager_in_ci
def test_the_stock_trainers_checkpoint_resumes_on_two_ranks(job, tmp_path, tmp_path_factory):
    expected = reference(tmp_path_factory)
    for weights in job.run(resume, folder=tmp_path, checkpoint=expected["folder"] / "checkpoint-4"):
        assert_same_weights(weights, expected["weights"])


def make_mistakes(group, monkeypatch, folder):
    import accelerate
    from transformers import Trainer

    from accelerators.integrations.transformers import DeviceArguments, DeviceTrainer

    class Bypassing(DeviceTrainer):
        def compute_loss(self, model, inputs, **options):
            return self.model(inputs["tokens"])

    data = [{"tokens": row} for row in TOKENS]
    args = DeviceArguments(
        str(folder), max_steps=1, optim="sgd", save_strategy="no", disable_tqdm=True, report_to="none"
    )
    # The gradients are averaged although the loss does not go through the wrapper.
    (bypassing := Bypassing(Bigram(), args, train_dataset=data)).train()
    first, second = group.all_gather_object(bypassing.model.hidden.weight.tolist())
    assert first == second != Bigram().hidden.weight.tolist()
    with pytest.raises(ArgumentError, match="Build DeviceTrainer instead"):
        Trainer(Bigram(), args)
    trainer = DeviceTrainer(Bigram(), args, train_dataset=data)
    monkeypatch.setattr(accelerate.PartialState(), "num_processes", 1)
    with pytest.raises(RendezvousError, match="the ranks would not split the data"):
        trainer.train()


@eager_in_ci
def test_a_silent_failure_becomes_an_error_on_every_rank(job, tmp_path):
    job.run(make_mistakes, folder=tmp_path)


def use_arguments(device, group, folder):
    from transformers import TrainingArguments

    from accelerators.integrations.transformers import DeviceArguments

    args = DeviceArguments(str(folder), device=device.name.upper())
    copies = [copy.deepcopy(args), dataclasses.replace(args, seed=1)]
    assert [each.device for each in copies] == [device.torch_device] * 2
    assert json.loads(copies[1].to_json_string())["device"] == device.name
    # As TRL's own trainers copy arguments that are not of their class.
    values = DeviceArguments(str(folder)).to_dict()
    plain = TrainingArguments(**{name: value for name, value in values.items() if not name.endswith("_token")})
    assert (plain.world_size, plain.device) == (2, device.torch_device)
    with args.main_process_first(local=False):
        assert (folder / "first").exists() == (group.rank == 1)
        (folder / "first").touch()


def test_arguments_can_be_copied_and_let_the_main_process_go_first(job, tmp_path):
    job.run(use_arguments, folder=tmp_path)


def train_with_and_without_checkpointing(group, folder):
    def run(**options):
        model, data = tiny_gpt2(dropout=0.3), {"train_dataset": [labelled(row) for row in range(8)]}
        build(folder, model, world_size=group.world_size, max_steps=1, trainer_options=data, **options).train()
        return weights_of(model)

    plain = run()
    for options in ({}, *({"gradient_checkpointing_kwargs": {"use_reentrant": each}} for each in (False, True))):
        torch.testing.assert_close(run(gradient_checkpointing=True, **options), plain)


@pytest.mark.parametrize("job", trainer_jobs("trn2-native", full=("cpu", "tpu-v6e-native", "trn1-xla")))
def test_recomputing_repeats_dropout(job, tmp_path):
    job.run(train_with_and_without_checkpointing, folder=tmp_path)


def predict_sequences(folder):
    from transformers import Seq2SeqTrainer, Seq2SeqTrainingArguments

    from accelerators.integrations.transformers import on_device

    prompts = torch.stack([row["input_ids"] for row in rows(5)])
    options = {"predict_with_generate": True, "per_device_eval_batch_size": 2, "report_to": "none"}
    for dispatch, count in ((False, 1), (False, 2), (True, 2)):
        config = {"dispatch_batches": dispatch}
        args = on_device(Seq2SeqTrainingArguments)(str(folder), accelerator_config=config, **options)
        trainer = on_device(Seq2SeqTrainer)(llama(pad_token_id=0), args)
        search = {"max_length": 8, "num_beams": count, "num_return_sequences": count}
        found = trainer.predict([{"input_ids": row, "labels": row} for row in prompts], **search)
        assert found.predictions[:, :8].tolist() == llama(pad_token_id=0).generate(prompts, **search).tolist()
        assert found.label_ids[:, :6].tolist() == prompts.tolist()


@pytest.mark.parametrize("job", trainer_jobs("cpu", full=("gaudi3-eager",)))
def test_generated_predictions_have_no_rows_that_only_filled_a_batch(job, tmp_path):
    job.run(predict_sequences, folder=tmp_path)

"""The transformers adapter in a world of one: `on_device`, mix-ins, options, refusals and released checkpoints."""

import copy
import dataclasses
import importlib
import inspect
import json
import os
import pickle
import pkgutil
import re
import sys
from unittest import mock

import pytest
import torch

from accelerators import AcceleratorError, ArgumentError
from support.processes import REPOSITORY
from support.sharding import llama
from support.trainers import (
    MARKS,
    QUIET,
    alone,
    assert_same_weights,
    build,
    rows,
    saved_weights,
)

pytestmark = MARKS
floor = pytest.mark.floor
RELEASED = REPOSITORY / "tests/integrations/released/0.1.0"


def adapter():
    return importlib.import_module("accelerators.integrations.transformers")


def ways_to_mix(ours, theirs):
    class First(ours, theirs): ...

    class Last(theirs, ours): ...

    class Own(ours): ...

    class Indirect(Own, theirs): ...

    class Child(adapter().on_device(theirs)): ...

    return [adapter().on_device(theirs), First, Last, Indirect, Child]


def ways_to_mix_arguments(theirs):
    ours = adapter().DeviceArguments
    return ways_to_mix(ours, theirs) + [dataclasses.dataclass(each) for each in ways_to_mix(ours, theirs)[1:]]


@alone
@pytest.mark.parametrize(
    "path",
    [
        "trl:SFTConfig",
        "trl:DPOConfig",
        "trl:GRPOConfig",
        "sentence_transformers:SentenceTransformerTrainingArguments",
        pytest.param("transformers:Seq2SeqTrainingArguments", marks=floor),
    ],
)
def test_arguments_keep_their_signature_and_defaults_however_they_are_mixed(path):
    theirs = pkgutil.resolve_name(path)
    stock = theirs("out", use_cpu=True, logging_steps=3).to_dict() | {"optim": "adamw_torch"}
    for cls in ways_to_mix_arguments(theirs):
        assert list(inspect.signature(cls).parameters) == [*inspect.signature(theirs).parameters, "device", "shard"]
        ours = cls("out", use_cpu=True, logging_steps=3).to_dict()
        assert ours.keys() == stock.keys()
        assert {name for name in stock if ours[name] != stock[name]} <= {"logging_dir", "local_rank"}


@floor
@alone
def test_a_users_own_fields_and_constructors_are_kept():
    from transformers import TrainingArguments

    @dataclasses.dataclass
    class Theirs(TrainingArguments):
        learning_rate: float = 1e-6
        optim: str = "sgd"
        names: list[str] = dataclasses.field(default_factory=list)

        def __post_init__(self):
            self.bf16 = not self.use_cpu
            super().__post_init__()

    @dataclasses.dataclass
    class Mine(adapter().DeviceArguments, Theirs):
        seed: int = 7
        extra: int = 1

    class Written(Theirs):
        def __init__(self, folder, beta=0.5, **options):
            super().__init__(folder, **options)
            self.beta = beta

    mine = Mine("out", extra=2)
    assert (mine.learning_rate, mine.optim, mine.names, mine.seed, mine.extra) == (1e-6, "sgd", [], 7, 2)
    assert (mine.bf16, mine.use_cpu, mine.dataloader_pin_memory) == (True, False, True)
    written = adapter().on_device(Written)("out", 0.1, device="CPU", shard=True)
    assert (written.beta, written.learning_rate, written.optim, written.shard) == (0.1, 1e-6, "sgd", True)
    assert written.to_dict()["device"] == "CPU"
    with pytest.raises(ArgumentError, match="has a field 'shard'"):
        adapter().on_device(dataclasses.make_dataclass("Clash", [("shard", int, 0)], bases=(TrainingArguments,)))


@floor
@alone
def test_trainers_keep_their_signature_and_their_overrides(tmp_path):
    from transformers import Seq2SeqTrainingArguments, Trainer

    class Theirs(Trainer):
        def __init__(self, model, teacher=None, args: "Seq2SeqTrainingArguments | None" = None, **options):
            super().__init__(model, args, **options)
            self.teacher = teacher

        def save_model(self, *args, **options):
            self.saved = super().save_model(*args, **options) or True

    arguments = adapter().on_device(Seq2SeqTrainingArguments)
    for cls in ways_to_mix(adapter().DeviceTrainer, Theirs):
        assert inspect.signature(cls) == inspect.signature(Theirs)
        args = arguments(str(tmp_path), max_steps=1, **QUIET)
        for trainer in (cls(llama(), "teacher", args), cls(model=llama(), teacher="teacher", args=args)):
            assert (trainer.teacher, type(trainer.accelerator).__name__) == ("teacher", "DeviceAccelerator")
            assert trainer.args is args
        trainer.save_model()
        assert trainer.saved


@alone
def test_a_trainer_gets_arguments_of_its_own_class(tmp_path, monkeypatch):
    from datasets import Dataset
    from tokenizers import Tokenizer, models
    from transformers import PreTrainedTokenizerFast
    from trl import DPOConfig, DPOTrainer, SFTConfig, SFTTrainer

    monkeypatch.chdir(tmp_path)
    on_device, ours = adapter().on_device, adapter().DeviceArguments
    words = PreTrainedTokenizerFast(tokenizer_object=Tokenizer(models.WordLevel({"a": 0}, "a")), eos_token="a")
    parts = {"train_dataset": Dataset.from_dict({"input_ids": [[1, 2]]}), "processing_class": words}
    default = on_device(SFTTrainer)(llama(), **parts).args
    assert (type(default), default.learning_rate) == (on_device(SFTConfig), SFTConfig.learning_rate)
    assert default.model_init_kwargs is None
    copied = on_device(SFTTrainer)(llama(), ours("out", learning_rate=0.5, shard=True), **parts).args
    assert (type(copied), copied.learning_rate, copied.shard) == (on_device(SFTConfig), 0.5, True)
    assert SFTTrainer(llama(), ours("out", learning_rate=0.5), **parts).args.learning_rate == 0.5
    for wrong in (ours("out"), DPOConfig("out", use_cpu=True)):
        with pytest.raises(ArgumentError, match=re.escape("Build on_device(DPOConfig)")):
            on_device(DPOTrainer)(llama(), args=wrong, **parts)


@floor
@alone
def test_on_device_always_gives_the_same_class():
    from transformers import Seq2SeqTrainer, Seq2SeqTrainingArguments, Trainer, TrainingArguments

    on_device = adapter().on_device
    assert (on_device(Trainer), on_device(TrainingArguments)) == (adapter().DeviceTrainer, adapter().DeviceArguments)
    for cls in (Seq2SeqTrainer, Seq2SeqTrainingArguments):
        assert on_device(cls) is on_device(cls) is on_device(on_device(cls))
        assert issubclass(on_device(cls), cls)


@floor
@alone
def test_arguments_are_copied_pickled_and_written_out():
    from transformers import Seq2SeqTrainingArguments

    cls = adapter().on_device(Seq2SeqTrainingArguments)
    shard = {"dtype": torch.bfloat16, "blocks": lambda module: True}
    args = cls("out", generation_num_beams=3, shard=shard, device="cpu")
    for same in (copy.copy(args), copy.deepcopy(args), dataclasses.replace(args, seed=1)):
        assert (type(same), same.generation_num_beams, same.shard, same.device.type) == (cls, 3, shard, "cpu")
    loaded = pickle.loads(pickle.dumps(args))
    assert (type(loaded), loaded.generation_num_beams, loaded.shard["dtype"]) == (cls, 3, "bfloat16")
    assert json.loads(args.to_json_string())["shard"] == loaded.shard


@floor
@alone
def test_a_command_line_sets_the_device_and_sharding():
    from transformers import HfArgumentParser, Seq2SeqTrainingArguments

    for cls in (adapter().DeviceArguments, adapter().on_device(Seq2SeqTrainingArguments)):
        lines = {
            (): False,
            ("--shard",): True,
            ("--shard", " False"): False,
            ("--shard", '{"dtype": "bf16"}'): {"dtype": "bf16"},
        }
        for line, shard in lines.items():
            (args,) = HfArgumentParser(cls).parse_args_into_dataclasses([*line, "--device", "cpu"])
            assert (args.to_dict()["device"], args.device.type, args.optim) == ("cpu", "cpu", "adamw_torch")
            assert args.shard == shard


@alone
def test_trls_parser_reads_sharding_from_yaml(tmp_path):
    from trl import DPOConfig, TrlParser

    (tmp_path / "run.yaml").write_text("beta: 0.3\nshard:\n  blocks: [LlamaDecoderLayer]\n")
    (args,) = TrlParser(adapter().on_device(DPOConfig)).parse_args_and_config(["--config", str(tmp_path / "run.yaml")])
    assert (args.beta, args.learning_rate, args.shard) == (0.3, 1e-6, {"blocks": ["LlamaDecoderLayer"]})


REFUSALS = {
    "DeviceArguments(device='cuda')": "cuda is unusable",
    "DeviceArguments(device=0)": "with a device's name",
    "DeviceArguments(fsdp=True)": "fsdp is set.*shard=",
    "DeviceArguments(ddp_backend='nccl')": "cpu needs gloo",
    "DeviceArguments(shard='full_shard')": "must be True, False or a dict",
    "DeviceArguments(shard=2)": "must be True, False or a dict",
    "DeviceArguments(shard={'replica': 2})": "no option 'replica'.*replicas",
    "DeviceArguments(shard={'dtype': 'half-ish'})": "Use bfloat16",
    "DeviceArguments(shard=True, save_on_each_node=True)": "cannot be combined with shard",
    "DeviceTrainer(llama(), TrainingArguments())": "Build DeviceArguments instead",
    "DeviceTrainer(llama(), device='cuda')": "cuda is unusable",
    "DeviceTrainer(llama(), DeviceArguments(shard={'blocks': 'Block'})).save_model()": "among.*LlamaDecoderLayer",
    "Trainer(llama(), DeviceArguments(shard=True))": "a plain Trainer .* Build DeviceTrainer",
    "DeviceArguments(shard=True, optim='lomo')": "cannot be combined with shard.*Use one of torch",
    "on_device(dict)": "got the class dict",
    "on_device(DeviceArguments())": "got an instance of DeviceArguments. Pass the class",
}


@floor
@alone
@pytest.mark.parametrize("source", REFUSALS)
def test_what_cannot_work_is_refused(source, tmp_path, monkeypatch):
    from transformers import Trainer, TrainingArguments

    monkeypatch.chdir(tmp_path)
    with pytest.raises(AcceleratorError, match=REFUSALS[source]):
        eval(source, {**vars(adapter()), "llama": llama, "Trainer": Trainer, "TrainingArguments": TrainingArguments})


@floor
@alone
@pytest.mark.parametrize("member", ["_save_rng_state", "_prepare_input"])
def test_a_renamed_private_method_is_an_error_at_import(member, monkeypatch):
    from transformers import Trainer

    monkeypatch.delitem(sys.modules, adapter().__name__)
    monkeypatch.delattr(Trainer, member)
    with pytest.raises(ImportError, match=rf"Trainer\.{member}, which transformers .* tested with"):
        adapter()


@floor
@alone
def test_the_device_chooses_the_compiler_unless_one_is_named(device, tmp_path):
    calls = []
    with mock.patch.object(device, "compile", lambda model, **options: calls.append(options) or model):
        for options in ({"torch_compile": True}, {"torch_compile_backend": "eager"}, {}):
            build(tmp_path, world_size=1, **options).evaluate()
    assert [options.get("backend") for options in calls] == [None, "eager"]


@floor
@alone
def test_a_dry_run_writes_nothing_and_says_so(device, tmp_path):
    trainer = build(tmp_path, world_size=1, max_steps=1, save_strategy="steps", save_steps=1)
    with mock.patch.object(type(device), "dry_run", True):
        for save in (trainer.train, trainer.save_model):
            with pytest.warns(UserWarning, match="was not written"):
                save()
    assert os.listdir(tmp_path) == []


@alone
@pytest.mark.parametrize("shard", [False, True])
def test_a_checkpoint_of_the_first_release_resumes(shard, tmp_path):
    """That release wrote the checkpoint after four of the five steps, and the model after the last."""
    args = torch.load(RELEASED / "checkpoint-4/training_args.bin", weights_only=False)
    assert (type(args), args.shard, args.to_dict()["device"]) == (adapter().DeviceArguments, False, "cpu")
    args.output_dir = str(tmp_path)
    args = dataclasses.replace(args, shard=True) if shard else args
    trainer = adapter().DeviceTrainer(llama(seed=7), args, train_dataset=rows())
    trainer.train(str(RELEASED / "checkpoint-4"))
    assert_same_weights(dict(trainer.model.state_dict()), saved_weights(RELEASED / "model"))

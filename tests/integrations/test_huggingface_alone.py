"""The Hugging Face adapters in a world of one: options, refusals and what needs no second rank."""

import json

import pytest

from support.scripts import run_script
from support.tiny_models import with_support

pytestmark = pytest.mark.frameworks

SCRIPT = """
import copy, dataclasses, json, os, pickle, sys, warnings
from unittest import mock

import torch
from accelerate.state import AcceleratorState
from transformers import HfArgumentParser, Seq2SeqTrainer, Seq2SeqTrainingArguments, TrainingArguments

from accelerators import AcceleratorError, get_device
from accelerators.integrations.accelerate import create_accelerator
from accelerators.integrations.transformers import DeviceArguments, DeviceTrainer
from support.tiny_models import TOKENS, Bigram, labelled, tiny_gpt2

found, device, data = {}, get_device(), [labelled(row) for row in range(4)]

def fresh(*args, **options):
    AcceleratorState._reset_state()
    return create_accelerator(*args, **options)

def refusal(source):
    try:
        eval(source)
    except AcceleratorError as error:
        return str(error)
    return "accepted"

def with_variable(name):
    with mock.patch.dict(os.environ, {name: "true"}):
        fresh()

def after_plain_arguments():
    accelerator = fresh()
    TrainingArguments()
    accelerator.prepare(Bigram())

found["refusals"] = {source: refusal(source) for source in json.loads(sys.argv[1])}

accelerator = fresh(" CPU ", mixed_precision="fp16")
model = Bigram()
model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), lr=0.1))
found["steps"] = []
for factor in (float("inf"), 1e-3):
    before = model.hidden.weight.detach().clone()
    accelerator.backward(model(TOKENS) * factor)
    optimizer.step()
    optimizer.zero_grad()
    found["steps"].append([accelerator.optimizer_step_was_skipped, torch.equal(before, model.hidden.weight)])
clone = copy.deepcopy(model)
torch.nn.init.zeros_(clone.embedding.weight)
found["copy_is_separate"] = clone(TOKENS).item() != model(TOKENS).item()
found["pickled"] = str(pickle.loads(pickle.dumps(fresh())).device)

(args,) = HfArgumentParser(DeviceArguments).parse_args_into_dataclasses(["--device", "cpu", "--max_steps", "1"])
found["parsed"] = [args.to_dict()["device"], str(args.device), args.world_size, args.optim.value]

@dataclasses.dataclass
class Arguments(DeviceArguments, Seq2SeqTrainingArguments): pass
class Trainer(DeviceTrainer, Seq2SeqTrainer): pass
found["mixed_in"] = Trainer(tiny_gpt2(), Arguments(max_steps=1), train_dataset=data).train().global_step

found["compilers"] = []
with mock.patch.object(device, "compile", lambda model, **options: found["compilers"].append(options) or model):
    for options in ({"torch_compile": True}, {"torch_compile_backend": "eager"}):
        DeviceTrainer(tiny_gpt2(), DeviceArguments(**options), eval_dataset=data).evaluate()

with mock.patch.object(type(device), "dry_run", True), warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    trainer = DeviceTrainer(tiny_gpt2(), DeviceArguments("dry", max_steps=1, save_steps=1), train_dataset=data)
    trainer.train()
    trainer.save_model()
    trainer.accelerator.save_state("dry/state")
    trainer.accelerator.save_model(trainer.model, "dry/model")
    trainer.accelerator.save({}, "dry/object")
found["dry"] = [os.listdir("dry"), sum("was not written" in str(each.message) for each in caught)]
print(json.dumps(found))
"""

REFUSALS = {
    "fresh('cpus')": "'cpu'",
    "fresh('cuda', cpu=True)": "also asks for the CPU",
    "fresh(mixed_precision='fp8')": "Use no or bf16 or fp16",
    "fresh(fsdp_plugin=object())": "fsdp_plugin is set",
    "with_variable('ACCELERATE_USE_DEEPSPEED')": "ACCELERATE_USE_DEEPSPEED is set",
    "fresh().reduce(torch.ones(1), 'average')": "no reduction 'average'",
    "after_plain_arguments()": "Use DeviceArguments instead",
    "DeviceArguments(device='cuda')": "cuda is unusable",
    "DeviceArguments(device=0)": "with a device's name",
    "DeviceArguments(fsdp=True)": "fsdp is set",
    "DeviceArguments(ddp_backend='nccl')": "cpu needs gloo",
    "DeviceTrainer(Bigram(), TrainingArguments())": "Build DeviceArguments instead",
    "DeviceTrainer(Bigram(), device='cuda')": "cuda is unusable",
}


@pytest.fixture(scope="module")
def found(tmp_path_factory):
    env = with_support({"HF_HUB_OFFLINE": "1"})
    return run_script(
        SCRIPT, json.dumps(list(REFUSALS)), env=env, cwd=tmp_path_factory.mktemp("alone"), preload="transformers"
    ).json()


@pytest.mark.parametrize("source", REFUSALS)
def test_what_cannot_work_is_refused(found, source):
    assert REFUSALS[source] in found["refusals"][source]


def test_an_overflow_in_float16_skips_the_update(found):
    assert found["steps"] == [[True, True], [False, False]]


def test_prepared_objects_can_be_copied(found):
    assert found["copy_is_separate"]
    assert found["pickled"] == "cpu"


def test_the_device_is_a_command_line_option(found):
    assert found["parsed"] == ["cpu", "cpu", 1, "adamw_torch"]


def test_the_classes_mix_into_other_trainers(found):
    assert found["mixed_in"] == 1


def test_the_device_chooses_the_compiler_unless_one_is_named(found):
    assert found["compilers"] == [{}, {"backend": "eager"}]


def test_a_dry_run_writes_nothing_and_says_so(found):
    assert found["dry"] == [[], 5]

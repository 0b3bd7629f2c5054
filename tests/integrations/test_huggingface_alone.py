"""The Accelerate adapter in a world of one: options, refusals and what needs no second rank."""

import json

import pytest

from support.scripts import run_script
from support.tiny_models import with_support

pytestmark = [pytest.mark.frameworks, pytest.mark.floor]

SCRIPT = """
import copy, json, os, pickle, sys, warnings
from unittest import mock

import torch
from accelerate.state import AcceleratorState
from transformers import TrainingArguments

from accelerators import AcceleratorError, get_device
from accelerators.integrations.accelerate import create_accelerator
from support.tiny_models import TOKENS, Bigram

found, device = {}, get_device()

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
    TrainingArguments("unused")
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

with mock.patch.object(type(device), "dry_run", True), warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    accelerator = fresh()
    accelerator.save_state("dry/state")
    accelerator.save_model(accelerator.prepare(Bigram()), "dry/model")
    accelerator.save({}, "dry/object")
found["dry"] = [os.path.exists("dry"), sum("was not written" in str(each.message) for each in caught)]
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


def test_a_dry_run_writes_nothing_and_says_so(found):
    assert found["dry"] == [False, 3]

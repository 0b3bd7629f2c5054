"""Accelerate's own distributed tests, from the installed package, with `create_accelerator` as their `Accelerator`.

Each case runs on two ranks under stock Accelerate on the CPU, and must pass with the adapter wherever it passes there.
Left out are the scripts that download models or data, need DeepSpeed or Accelerate's FSDP, or test its launchers.
"""

import ast
import functools
import importlib
import importlib.util
import inspect
import itertools
import os
import sys
from pathlib import Path
from unittest import mock

import pytest

from support.ranks import Job, jobs

pytestmark = [pytest.mark.frameworks, pytest.mark.full]

PACKAGE = "accelerate.test_utils.scripts"
SCRIPTS = ("test_script", "test_sync", "test_ops", "test_distributed_data_loop", "test_ddp_comm_hook")
SCRIPTS += ("external_deps.test_metrics",)

SWITCHES = [
    dict(zip(("split_batches", "dispatch_batches", "sync_each_batch"), values, strict=True))
    for values in itertools.product((False, True), repeat=3)
]
HOOKS = [("NO", "NO"), ("FP16", "NO"), ("BF16", "NO"), ("POWER_SGD", "NO"), ("POWER_SGD", "FP16")]
HOOKS += [("POWER_SGD", "BF16"), ("BATCHED_POWER_SGD", "NO"), ("BATCHED_POWER_SGD", "FP16")]
HOOKS += [("BATCHED_POWER_SGD", "BF16")]
# What each script's main() passes, where that is more than its accelerator or state.
VARIANTS = {
    "training_check": [{"use_seedable_sampler": False}, {"use_seedable_sampler": True}],
    "test_gradient_accumulation": SWITCHES,
    "test_gradient_accumulation_with_opt_and_scheduler": SWITCHES,
    "test_data_loader": [{"data_loader": kind} for kind in ("plain", "shuffled", "batch_sampler", "sampler")],
    "test_torch_metrics": [{"num_samples": 99, **switches} for switches in SWITCHES[::2]] + [{"num_samples": 512}],
    "test_ddp_comm_hook": [{"comm_hook": hook, "comm_wrapper": wrapper} for hook, wrapper in HOOKS],
}
PRESETS = ("cpu", "gaudi2-lazy")
ONE_RANK = {"test_noop_sync"}
DOWNLOADS = {"test_mrpc"}
RULED_OUT_ON_XLA = {
    "training_check": "has no autocast to float16",
    "test_gather_non_contiguous": "assert not tensor.is_contiguous",
}


def find_cases():
    """From the source, so that collecting imports no framework and a new release's tests join by themselves."""
    spec = importlib.util.find_spec("accelerate")
    for script in SCRIPTS if spec else ():
        path = Path(spec.origin).parent.joinpath("test_utils/scripts", script.replace(".", "/") + ".py")
        for node in ast.parse(path.read_text()).body:
            name = getattr(node, "name", "")
            is_test = name.startswith(("test_", "check_seedable")) or name.endswith("_check")
            for variant in VARIANTS.get(name, [{}]) if is_test and name not in DOWNLOADS else ():
                yield script, name, tuple(variant.items())


def case_id(case):
    script, name, variant = case
    return "-".join([script.rpartition(".")[2], name, *(str(value) for _, value in variant)])


def import_script(name):
    # test_metrics imports these for its one test that downloads.
    absent = [each for each in ("evaluate", "datasets") if name.endswith("metrics") and each not in sys.modules]
    stand_ins = {each: mock.Mock() for each in absent if not importlib.util.find_spec(each)}
    importlib.import_module("transformers")
    sys.modules.update(stand_ins)
    try:
        return importlib.import_module(f"{PACKAGE}.{name}")
    finally:
        for each in stand_ins:
            del sys.modules[each]


def build_loader(script, kind):
    from torch.utils.data import BatchSampler, DataLoader, RandomSampler, default_collate

    data = script.DummyDataset()
    batches = BatchSampler(RandomSampler(data), script.BATCH_SIZE, drop_last=False)
    options = {
        "plain": {"batch_size": script.BATCH_SIZE},
        "shuffled": {"batch_size": script.BATCH_SIZE, "shuffle": True},
        "batch_sampler": {"batch_sampler": batches},
        "sampler": {"sampler": batches, "batch_size": None, "collate_fn": default_collate},
    }
    return DataLoader(data, num_workers=script.NUM_WORKERS, **options[kind])


def run_case(case, stock, folder):
    import numpy
    import torch
    from accelerate import Accelerator, DataLoaderConfiguration, DDPCommunicationHookType, DistributedType, PartialState
    from accelerate.state import AcceleratorState, GradientState

    if stock:
        make = functools.partial(Accelerator, cpu=True)
    else:
        from accelerators.integrations.accelerate import create_accelerator as make
    AcceleratorState._reset_state()
    GradientState._reset_state()
    name, function, arguments = case[0], case[1], dict(case[2])
    loading = {key: arguments[key] for key in ("split_batches", "dispatch_batches") if key in arguments}
    accelerator = make(dataloader_config=DataLoaderConfiguration(**loading))
    # As each main() has left the generators by then.
    torch.manual_seed(accelerator.process_index if name == "test_distributed_data_loop" else 0)
    script = import_script(name)
    test = getattr(script, function)
    supplied = {
        "accelerator": lambda: accelerator,
        "state": PartialState,
        "datasets_Dataset": lambda: importlib.import_module("datasets").Dataset,
        "data_loader": lambda: build_loader(script, arguments["data_loader"]),
        "comm_hook": lambda: DDPCommunicationHookType[arguments["comm_hook"]],
        "comm_wrapper": lambda: DDPCommunicationHookType[arguments["comm_wrapper"]],
        "comm_state_option": dict,
    }
    wanted = inspect.signature(test).parameters
    values = {
        key: supplied[key]() if key in supplied else arguments[key] for key in wanted if key in supplied | arguments
    }
    if function == "test_join_raises_warning_for_non_ddp_distributed":
        accelerator.state.distributed_type = DistributedType.FSDP
    os.chdir(folder)
    default_rng = numpy.random.default_rng

    def seeded(seed=None):
        """The scripts draw some data from the system's entropy, and then miss their own tolerances now and then."""
        return default_rng(0 if seed is None else seed)

    with mock.patch.object(script, "Accelerator", make, create=True), mock.patch("numpy.random.default_rng", seeded):
        test(**values)


@functools.cache
def stock_failure(case, folder):
    # Beside torch_xla, stock Accelerate stays on the CPU only if it is imported after this variable is set.
    preload = () if importlib.util.find_spec("torch_xla") else "transformers"
    try:
        Job("cpu", 1 if case[1] in ONE_RANK else 2, preload=preload, env={"USE_TORCH_XLA": "0"}).run(
            run_case, case=case, stock=True, folder=folder, timeout=60
        )
    except AssertionError as error:
        return str(error).strip().splitlines()[-1]
    return None


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("scripts")


@pytest.mark.parametrize("case", list(find_cases()), ids=case_id)
@pytest.mark.parametrize("job", jobs(full=[*PRESETS, "trn1-xla"], preload="transformers", env={"ADAPTER": "1"}))
def test_what_passes_with_stock_accelerate_passes_with_the_adapter(job, case, folder):
    if case[1] in ONE_RANK:
        job = Job(job.preset, 1, preload="transformers", env={"ADAPTER": "1"})
    try:
        job.run(run_case, case=case, stock=False, folder=folder, timeout=60)
    except AssertionError as error:
        if job.preset == "trn1-xla" and (reason := RULED_OUT_ON_XLA.get(case[1])) and reason in str(error):
            pytest.xfail(f"The stack rules it out: {reason}")
        if failure := stock_failure(case, folder):
            pytest.xfail(f"Stock Accelerate fails too: {failure}")
        raise


def test_stock_accelerate_passes_all_but_the_cases_for_gpus(folder):
    """Otherwise a broken baseline would excuse any failure above."""
    cases = list(find_cases())
    failed = [case for case in cases if stock_failure(case, folder)]
    print(f"Stock Accelerate passes {len(cases) - len(failed)} of {len(cases)} cases.")
    assert len(cases) > 60
    assert [case_id(case) for case in failed if "join" not in case[1] and "comm_hook" not in case[1]] == []


@pytest.mark.parametrize("script", SCRIPTS[:4])
@pytest.mark.parametrize("job", jobs(full=PRESETS, preload="transformers", fresh=True))
def test_a_whole_script_runs_through(job, script, folder):
    job.run(run_case, case=(script, "main", ()), stock=False, folder=folder)

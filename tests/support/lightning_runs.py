"""The jobs that the tests of the Trainer and of Fabric share. Each runs once per test session."""

import json
from dataclasses import dataclass, field

import pytest

from support.processes import REPOSITORY, free_port, rank_env, wait_all
from support.ranks import EAGER_PRESETS, jobs
from support.scripts import start_script

OFFLINE = REPOSITORY / "tests" / "support" / "offline"
_JOB = REPOSITORY / "tests" / "integrations" / "lightning_job.py"

_TRAINING = ("fit", "fabric_fit")
_EVERYTHING = (
    "init_module",
    *_TRAINING,
    "evaluate",
    "manual",
    "precisions",
    "fabric_precisions",
    "fabric_collectives",
    "sigterm",
)


@dataclass(frozen=True)
class Run:
    device_type: str
    start: str
    preset: str | None = None
    scenarios: tuple = _EVERYTHING
    world_size: int = 2
    refused_precisions: frozenset = field(default_factory=frozenset)
    in_ci: bool = True


RUNS = {
    "cpu": Run("cpu", "devices", in_ci=False),
    "cpu-alone": Run("cpu", "alone", world_size=1),
    "cpu-two-nodes": Run("cpu", "nodes", scenarios=_TRAINING),
    "gaudi2-lazy": Run("hpu", "devices", "gaudi2-lazy", refused_precisions=frozenset({"64-true"})),
    "trn2-native": Run("neuron", "torchrun", "trn2-native", refused_precisions=frozenset({"64-true"}), in_ci=False),
    "example": Run("cpu", "variables", scenarios=(*_TRAINING, "evaluate", "fabric_collectives")),
    "trn1-xla": Run("xla", "devices", "trn1-xla", refused_precisions=frozenset({"16-mixed", "64-true"}), in_ci=False),
    "tpu-v4-xla": Run("xla", "variables", "tpu-v4-xla", _TRAINING),
}

# Written out, so that no test takes its expectation from the device that it tests.
NARROW_INT64 = {"gaudi2-lazy", "trn2-native", "trn1-xla"}

_outcomes = {}


def lightning_jobs(*presets, full=(), newest_only=(), **options):
    """`jobs` that import Lightning once, and run with its oldest release too."""
    # CI installs that release beside a torch that is too old for the eager presets.
    left_out = set(presets) & {*EAGER_PRESETS, *newest_only}
    return [
        pytest.param(*each.values, id=each.id, marks=[*each.marks, *[pytest.mark.floor] * (each.id not in left_out)])
        for each in jobs(*presets, full=full, preload="lightning", **options)
    ]


def on_runs(*names):
    """Parametrises a test's `run`. One worker gets all the tests of a run."""
    cases = []
    for name in names:
        marks = [pytest.mark.xla] * (RUNS[name].device_type == "xla") + [pytest.mark.full] * (not RUNS[name].in_ci)
        if name == "cpu-two-nodes" or not RUNS[name].in_ci:
            marks.append(pytest.mark.floor)
        cases.append(pytest.param(name, marks=[*marks, pytest.mark.xdist_group(f"lightning-{name}")]))
    return pytest.mark.parametrize("run", cases)


def runs_with(scenario):
    return on_runs(*(name for name, run in RUNS.items() if scenario in run.scenarios))


def reports(name, scenario, tmp_path_factory):
    """What each rank saw in that scenario, in the order of Lightning's ranks."""
    if name not in _outcomes:
        _outcomes[name] = None
        _outcomes[name] = _launch(name, tmp_path_factory.mktemp("lightning"))
    assert _outcomes[name], f"the job on {name} failed in an earlier test"
    return [report[scenario] for report in _outcomes[name]]


def _launch(name, folder):
    run, env, port = RUNS[name], {}, free_port()
    if run.preset:
        env = {"ACCELERATORS_SIMULATE": run.preset}
    elif name == "example":
        from support.example import example_env

        env = example_env()
    layout = {"devices": {"devices": 2}, "nodes": {"devices": 1, "num_nodes": 2}}.get(run.start, {})
    job = (_JOB, folder, json.dumps(layout), *run.scenarios)
    identities = [{}]
    if run.start == "variables":
        identities = [rank_env(rank, 2, port) for rank in range(2)]
    elif run.start == "nodes":
        master = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "WORLD_SIZE": 2}
        identities = [master | {"NODE_RANK": node} for node in range(2)]
    elif run.start == "torchrun":
        job = (
            "-m",
            "torch.distributed.run",
            "--nproc-per-node=2",
            "--master-addr=127.0.0.1",
            f"--master-port={port}",
            *job,
        )
    ranks = [start_script(*job, env=env | identity, cwd=folder, preload="lightning") for identity in identities]
    for finished in wait_all(ranks, timeout=500):
        finished.check()
    return [json.loads((folder / f"report{rank}.json").read_text()) for rank in range(run.world_size)]


def assert_matches_reference(results, tolerance=1e-5):
    """Each result has the samples that a rank `seen`, and its final `weights`."""
    from support.lightning_model import Net, flat_weights, reference

    expected = flat_weights(reference(*(result["seen"] for result in results)))
    assert expected != pytest.approx(flat_weights(Net()), abs=2 * tolerance)
    for result in results:
        assert result["weights"] == pytest.approx(expected, abs=tolerance)
        assert result["weights"] == results[0]["weights"]


def assert_precisions(name, results):
    dtypes = {"bf16-mixed": "bfloat16", "16-mixed": "float16", "bf16-true": "bfloat16", "64-true": "float64"}
    for precision, dtype in dtypes.items():
        found = [result[precision] for result in results]
        if precision in RUNS[name].refused_precisions:
            assert found[0]["refusal"].startswith(f"DTypeError: precision='{precision}' needs")
            assert "Use 'bf16-mixed'" in found[0]["refusal"]
        else:
            assert (found[0]["refusal"], found[0].get("dtype")) == (None, f"torch.{dtype}")
            assert_matches_reference(found, tolerance=0.03)


def assert_portable(path, keys):
    """The file opens with torch alone, and holds CPU tensors under the model's own names."""
    import torch

    locations = set()
    checkpoint = torch.load(path, lambda storage, location: locations.add(location) or storage, weights_only=True)
    assert locations == {"cpu"}
    section, name = keys
    assert name in checkpoint[section]


def steps_in(events):
    """The last call to the device that followed each batch, before the next began."""
    endings = []
    for event in events:
        if event in ("train", "evaluate"):
            endings.append([event, None])
        elif endings and endings[-1][1] != "step":
            endings[-1][1] = event
    return [tuple(ending) for ending in endings]

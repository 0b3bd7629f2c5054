"""What the Trainer's and Fabric's arguments come to, on a simulated machine with eight cards."""

import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from accelerators import ArgumentError
from support.processes import rank_env
from support.scripts import run_script

pytestmark = pytest.mark.frameworks


def ranks_env(rank, world_size, **more):
    return {name: str(value) for name, value in (rank_env(rank, world_size, 29500) | more).items()}


TWO_NODES = ranks_env(5, 8, LOCAL_RANK=1, LOCAL_WORLD_SIZE=4, GROUP_RANK=1)
POD = {"RANK": "1", "WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "29500"}
BY_HAND = {"NODE_RANK": "1", "WORLD_SIZE": "8", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "29500"}
SRUN = {
    "SLURM_JOB_ID": "7",
    "SLURM_STEP_ID": "0",
    "SLURM_NTASKS": "2",
    "SLURM_STEP_NUM_TASKS": "2",
    "SLURM_PROCID": "1",
    "SLURM_LOCALID": "1",
    "SLURM_NODEID": "0",
    "SLURM_STEP_NODELIST": "localhost",
    "SLURM_STEP_TASKS_PER_NODE": "2",
}

# The global rank, world size, local rank and node rank, and whether this process starts others.
ACCEPTED = {
    "nothing": ({}, [0, 1, 0, 0], False),
    "count": ({"options": {"devices": 4}}, [0, 4, 0, 0], True),
    "text": ({"options": {"devices": " 0, 1 "}}, [0, 2, 0, 0], True),
    "first device": ({"options": {"devices": [0]}}, [0, 1, 0, 0], False),
    "launched": ({"env": TWO_NODES}, [5, 8, 1, 1], False),
    "launched, all devices": ({"env": TWO_NODES, "options": {"devices": -1}}, [5, 8, 1, 1], False),
    "launched, without num_nodes": ({"env": TWO_NODES, "options": {"devices": 4}}, [5, 8, 1, 1], False),
    "launched, spelt out": ({"env": TWO_NODES, "options": {"devices": 4, "num_nodes": 2}}, [5, 8, 1, 1], False),
    "one process per pod": ({"env": POD, "options": {"devices": 4, "num_nodes": 2}}, [4, 8, 0, 1], True),
    "nodes by hand": ({"env": BY_HAND, "options": {"devices": 4, "num_nodes": 2}}, [4, 8, 0, 1], True),
    "srun": ({"env": SRUN}, [1, 2, 1, 0], False),
    "srun, own signal": ({"env": SRUN | {"SLURM_NTASKS_PER_NODE": "2"}, "special": "requeueing"}, [1, 2, 1, 0], False),
    "same accelerator": ({"options": {"accelerator": "HPU"}}, [0, 1, 0, 0], False),
    "named": ({"strategy": {"device": " CPU "}, "options": {"accelerator": "cpu"}}, [0, 1, 0, 0], False),
    "by name": ({"name": " Accelerators ", "options": {"devices": 4}}, [0, 4, 0, 0], True),
    "by name, one device": ({"name": "accelerators"}, [0, 1, 0, 0], False),
    "by name, on a Mac": ({"name": "accelerators", "special": "mac"}, [0, 1, 0, 0], False),
    "sharded, one device": ({"name": "accelerators_sharded"}, [0, 1, 0, 0], False),
    "on a Mac": ({"special": "mac"}, [0, 1, 0, 0], False),
}

REFUSED = {
    "second device": ({"options": {"devices": [1]}}, "PlacementError", "HABANA_VISIBLE_MODULES=1, and pass devices=1"),
    "second visible device": (
        {"env": {"HABANA_VISIBLE_MODULES": "4,5"}, "options": {"devices": "1,"}},
        "PlacementError",
        "HABANA_VISIBLE_MODULES=5,",
    ),
    "absent device": ({"options": {"devices": [8]}}, "PlacementError", "only 8 are visible"),
    "second processor": ({"strategy": {"device": "cpu"}, "options": {"devices": [1]}}, "PlacementError", "devices=1"),
    "too many": ({"options": {"devices": 9}}, "PlacementError", "9"),
    "absurd": ({"options": {"devices": 10**11}}, "ArgumentError", "names no devices"),
    "fewer than launched": ({"env": TWO_NODES, "options": {"devices": 1}}, "LauncherError", "8 ranks, 4 on this node"),
    "other nodes": ({"env": TWO_NODES, "options": {"num_nodes": 3}}, "LauncherError", "num_nodes=3"),
    "more than torchrun's": (
        {"env": ranks_env(0, 1, TORCHELASTIC_RUN_ID="none"), "options": {"devices": 2}},
        "LauncherError",
        "torchrun",
    ),
    "nodes without a launcher": ({"options": {"num_nodes": 2}}, "LauncherError", "NODE_RANK (0 to 1)"),
    "other accelerator": ({"options": {"accelerator": "cpu"}}, "ArgumentError", "which runs on hpu"),
    "any GPU": ({"options": {"accelerator": "gpu"}}, "ArgumentError", "DeviceStrategy(device=NAME)"),
    "accelerator object": ({"special": "accelerator object"}, "ArgumentError", "conflicts"),
    "environment": ({"special": "environment"}, "ArgumentError", "Remove LightningEnvironment"),
    "foreign autocast": ({"special": "foreign autocast"}, "DTypeError", "device='hpu'"),
    "unknown device": ({"strategy": {"device": "hpuu"}}, "UnknownDeviceError", "hpu"),
    "unavailable device": ({"strategy": {"device": "neuron"}}, "DeviceUnavailableError", "neuron"),
    "unknown option": ({"strategy": {"start_method": "spawn"}}, "ArgumentError", "start_method"),
    "by name, other accelerator": (
        {"name": "accelerators", "options": {"accelerator": "cpu"}},
        "ArgumentError",
        "which runs on hpu",
    ),
    "sharded in lazy mode": (
        {"name": "accelerators_sharded", "options": {"devices": 2}},
        "UnsupportedError",
        "PT_HPU_LAZY_MODE=0",
    ),
    "unknown shard option": ({"strategy": {"shard": {"block": "A"}}}, "ArgumentError", "It takes blocks, replicas"),
    "shard as text": ({"strategy": {"shard": "no"}}, "ArgumentError", "must be True, False or a dict"),
    "unknown shard dtype": ({"strategy": {"shard": {"dtype": "b16"}}}, "ArgumentError", "Use bfloat16"),
    "reused": ({"special": "reused"}, "ArgumentError", "Make a new one"),
    "other adapter": ({"special": "other adapter"}, "ArgumentError", "Import it from accelerators.integrations."),
}

both = pytest.mark.parametrize("kind", ["trainer", "fabric"])


@pytest.fixture(scope="module")
def outcomes():
    cases = json.dumps({name: case for name, (case, *_) in (ACCEPTED | REFUSED).items()})
    script = Path(__file__).with_name("lightning_setups.py")
    return run_script(script, cases, preset="gaudi2-lazy", preload="lightning").json()


@both
@pytest.mark.parametrize("name", ACCEPTED)
def test_ranks_and_samplers_follow_the_real_world(outcomes, name, kind):
    _, ranks, spawns = ACCEPTED[name]
    found = outcomes[name][kind]
    assert (found.get("error"), found.get("ranks"), found.get("spawns")) == (None, ranks, spawns)
    assert (found["sampler"] or {"rank": 0, "num_replicas": 1}) == {"rank": ranks[0], "num_replicas": ranks[1]}
    assert found["backend"] == ("gloo" if name == "named" else "hccl")


@both
@pytest.mark.parametrize("name", REFUSED)
def test_what_cannot_be_honoured_is_refused_with_a_remedy(outcomes, name, kind):
    _, error, words = REFUSED[name]
    message = outcomes[name][kind].get("error", "no error")
    assert message.startswith(error)
    assert words in message


def test_slurm_jobs_are_requeued_as_under_lightnings_own_strategies(outcomes):
    found = [outcomes[name]["trainer"]["requeue"] for name in ("launched", "srun", "srun, own signal")]
    assert found == [False, [True, "SIGUSR1"], [False, "SIGHUP"]]


def test_other_strategies_are_left_alone(outcomes):
    assert outcomes["stock"] == ["CPUAccelerator", "cpu", "cpu"]


@given(st.text() | st.text("0123456789,[]- ") | st.integers() | st.lists(st.integers(-1, 9) | st.none()) | st.floats())
def test_any_devices_argument_gives_distinct_indices_or_our_error(devices):
    from accelerators.integrations._lightning.devices import parse_devices

    try:
        indices = parse_devices(devices)
    except ArgumentError:
        return
    assert len(set(indices)) == len(indices)
    assert all(index >= 0 for index in indices)

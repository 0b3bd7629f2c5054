import json

import pytest

from support.example import path_env, plugins_env
from support.processes import CLI, rank_env, run

DEVICE_KEYS = [
    "name",
    "status",
    "count",
    "model",
    "stack",
    "backend",
    "reason",
    "remedy",
    "simulated",
    "capabilities",
    "narrowed",
    "replaced",
]


def doctor(*options, status=0, env=None):
    finished = run([*CLI, "doctor", "--json", *options], env=env)
    assert (finished.returncode, finished.stderr) == (status, ""), finished.stdout
    return json.loads(finished.stdout)


@pytest.mark.quick
def test_the_json_report():
    report = doctor("--simulate", " Gaudi3-Eager", env=rank_env(1, 2, 29500))
    assert list(report) == ["version", "selected", "devices", "ranks", "placement", "warnings", "errors"]
    assert all(list(device) == DEVICE_KEYS for device in report["devices"])
    first = report["devices"][0]
    assert (report["selected"], first["name"], first["count"], first["simulated"]) == ("hpu", "hpu", 8, True)
    assert report["ranks"] == {
        "rank": 1,
        "world_size": 2,
        "local_rank": 1,
        "local_world_size": 2,
        "node_rank": 0,
        "master_addr": "127.0.0.1",
        "master_port": 29500,
        "launcher": "env",
    }
    placement = report["placement"]
    assert (placement["device"], placement["physical"], placement["env"]["HLS_MODULE_ID"]) == ("hpu:0", "1", "1")


@pytest.mark.quick
def test_the_text_is_aligned_and_marks_the_choice_and_the_simulation():
    lines = run([*CLI, "doctor", "--simulate", "trn2-native"]).check().stdout.splitlines()
    assert lines[1].startswith("* neuron") and lines[1].index("SIMULATED") == lines[0].index("DETAILS")
    assert "Selected   neuron" in lines and len(lines) < 25 and max(map(len, lines)) <= 120


def test_it_works_when_torch_cannot_be_imported(tmp_path):
    (tmp_path / "torch").mkdir()
    (tmp_path / "torch" / "__init__.py").write_text("raise ImportError('libcudnn.so.9 is missing')")
    assert doctor(env=path_env(tmp_path))["selected"] == "cpu"
    for command in (["check", "--nproc", 1], ["run", "script.py"]):
        finished = run([*CLI, *command], env=path_env(tmp_path))
        said = " ".join((finished.stdout + finished.stderr).split())
        assert finished.returncode == 1 and "libcudnn.so.9 is missing" in said and "Traceback" not in said


@pytest.mark.parametrize(
    ("options", "env", "kind", "missing"),
    [
        (["--device", "cdua"], {}, "UnknownDeviceError", "selected"),
        (["--device", "hpu"], {}, "DeviceUnavailableError", "selected"),
        ([], {"RANK": "one", "WORLD_SIZE": "2"}, "LauncherError", "ranks"),
        (["--simulate", "gaudi2-lazy"], rank_env(8, 9, 29500), "PlacementError", "placement"),
        (["--simulate", "gaudi9"], {}, "UnknownDeviceError", "selected"),
        (["--replay", "absent.json"], {}, "SnapshotError", "selected"),
    ],
)
def test_a_problem_is_status_1_without_a_traceback(options, env, kind, missing):
    report = doctor(*options, env=env, status=1)
    assert [error["type"] for error in report["errors"]] == [kind] and report[missing] is None
    finished = run([*CLI, "doctor", *options], env=env)
    assert finished.returncode == 1 and f"Error      {kind}" in finished.stdout and not finished.stderr


@pytest.mark.quick
def test_a_fallback_is_a_problem(tmp_path):
    report = doctor(env=plugins_env(tmp_path, faulty="1 / 0"), status=1)
    assert report["selected"] == "cpu" and "ZeroDivisionError" in report["warnings"][0]


@pytest.mark.parametrize("preset", ["", "trn2-native", "gaudi2-lazy", "tpu-v6e-native"])
def test_a_capture_replays_to_the_same_report_and_holds_no_secret(preset, tmp_path):
    env = rank_env(1, 4, 29500) | {"ACCELERATORS_SIMULATE": preset, "AWS_SESSION": "a secret"}
    live = doctor("--capture", path := tmp_path / "my host.json", env=env)
    assert doctor("--replay", path) == live | {"warnings": []}
    assert "a secret" not in path.read_text()


def test_a_capture_that_cannot_be_written(tmp_path):
    assert doctor("--capture", tmp_path, status=1)["errors"][0]["type"] == "SnapshotError"


@pytest.mark.quick
def test_presets_lists_every_machine():
    names = [line.split()[0] for line in run([*CLI, "presets"]).check().stdout.splitlines()[1:]]
    assert names == ["gaudi2-lazy", "gaudi3-eager", "tpu-v4-xla", "tpu-v6e-native", "trn1-xla", "trn2-native"]


@pytest.mark.parametrize(
    "words",
    ["", "docter", "doctor --nproc 2", "check --nproc 0", "check --nproc two", "doctor --replay a --simulate b"],
)
def test_wrong_usage_is_status_2(words):
    finished = run([*CLI, *words.split()])
    assert finished.returncode == 2 and "usage:" in finished.stderr

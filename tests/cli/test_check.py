import importlib.util
import json

import pytest

from support.example import path_env, plugins_env
from support.processes import CLI, rank_env, run

SIMULATED = [
    pytest.param("trn1-xla", "neuron", "xla", 2, marks=pytest.mark.xla),
    pytest.param("tpu-v4-xla", "tpu", "xla", 2, marks=pytest.mark.xla),
    pytest.param("trn2-native", "neuron", "neuron", 2, marks=pytest.mark.presets),
    pytest.param("gaudi2-lazy", "hpu", "hccl", 2, marks=pytest.mark.presets),
    pytest.param("gaudi3-eager", "hpu", "hccl", 2, marks=pytest.mark.presets),
    pytest.param("tpu-v6e-native", "tpu", "tpu_dist", 4, marks=pytest.mark.presets),
]


def test_each_step_is_shown():
    lines = run([*CLI, "check"]).check().stdout.splitlines()
    assert lines[0].startswith("ok      start          2 ranks on cpu") and lines[-1] == "17 of 17 checks passed."
    assert sum(line.startswith("ok ") for line in lines) == 17 and "MiB/s" in lines[-3]


@pytest.mark.parametrize("torch_first", [False, True], ids=["torch last", "torch first"])
@pytest.mark.parametrize(("preset", "device", "backend", "world_size"), SIMULATED)
def test_every_preset_passes_in_both_import_orders(preset, device, backend, world_size, torch_first, tmp_path):
    if torch_first:
        (tmp_path / "sitecustomize.py").write_text("import os\nif 'RANK' in os.environ:\n    import torch\n")
    finished = run([*CLI, "check", "--json", "--simulate", preset], env=path_env(tmp_path)).check()
    report = json.loads(finished.stdout)
    assert "Error in sitecustomize" not in finished.stderr
    assert report == {
        "ok": True,
        "device": device,
        "backend": backend,
        "world_size": world_size,
        "simulated": True,
        "checks": report["checks"],
    }
    assert [list(check) for check in report["checks"]] == [["name", "ok", "detail"]] * 17


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--device", "neuron"], "no_hardware"),
        pytest.param(["--simulate", "gaudi2-lazy", "--nproc", 9], "9 ranks", marks=pytest.mark.presets),
        (["--simulate", "trn1"], "Did you mean 'trn1-xla'"),
        pytest.param(
            ["--simulate", "trn1-xla"],
            "pip install 'torch-xla",
            marks=pytest.mark.skipif(bool(importlib.util.find_spec("torch_xla")), reason="torch-xla is installed"),
        ),
    ],
)
def test_what_cannot_start_says_why(options, cause):
    finished = run([*CLI, "check", *options])
    assert finished.returncode == 1 and finished.stderr.startswith("error: ") and cause in finished.stderr
    report = json.loads(run([*CLI, "check", "--json", *options]).stdout)
    assert report["ok"] is False and cause in report["checks"][0]["detail"]


def test_it_never_passes_on_the_cpu_in_place_of_a_broken_device(tmp_path):
    finished = run([*CLI, "check"], env=plugins_env(tmp_path, faulty="1 / 0"))
    assert finished.returncode == 1 and "ZeroDivisionError" in finished.stderr
    assert "set ACCELERATORS_DEVICE=cpu" in finished.stderr and "silence" not in finished.stderr


def test_a_crash_still_gives_one_failed_report(tmp_path):
    source = """
        import os, accelerators
        class Crashing(accelerators.BaseDevice):
            name, device_type, distributed_backend = "crashing", "cpu", "gloo"
            def probe(self): return accelerators.Probe("available", 2)
            def import_env(self, ranks): os._exit(7)
        accelerators_devices = accelerators.hookimpl(lambda host: [Crashing(host)])
    """
    finished = run([*CLI, "check", "--json"], env=plugins_env(tmp_path, crashing=source))
    report = json.loads(finished.stdout)
    assert (
        finished.returncode == 1 and not report["ok"] and "rank 1 ended with status 7" in report["checks"][0]["detail"]
    )


def test_it_joins_a_launcher_that_started_one_rank():
    report = run([*CLI, "check", "--json"], env=rank_env(0, 1, 29500)).json()
    assert (report["ok"], report["world_size"]) == (True, 1)

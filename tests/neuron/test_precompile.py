import pytest

from accelerators import AcceleratorError
from support.neuron import VISIBLE, job, neuron, run_simulated, torchrun_env
from support.processes import CLI, run
from support.scripts import run_script_ranks

TRAINING = """
import sys
from pathlib import Path

import torch
from accelerators import get_device, save_checkpoint

folder, device = Path(sys.argv[1]), get_device()
with device.init_process_group() as group:
    device.manual_seed(0)
    model = device.data_parallel(device.to(torch.nn.Linear(4, 1)))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(3):
        loss = model(device.to(torch.randn(8, 4))).square().mean()
        loss.backward()
        device.step(optimizer)
        optimizer.zero_grad()
    seen = group.all_gather_object((device.dry_run, loss.item() == 0))
    save_checkpoint(model.module.state_dict(), folder / "last.pt")
    (folder / f"seen{group.rank}").write_text(repr(seen))
"""


def test_the_extraction_variables_make_a_dry_run():
    assert neuron(**neuron().extraction_env()).dry_run


def test_precompiling_without_a_cache_is_refused_before_the_extraction():
    with pytest.raises(AcceleratorError, match="--no_cache"):
        neuron(NEURON_CC_FLAGS="-O1 --no_cache").extraction_env()


@pytest.mark.xla
def test_the_real_run_finds_every_graph_compiled(tmp_path):
    script, cache, temporary = tmp_path / "train.py", tmp_path / "my cache", tmp_path / "tmp"
    script.write_text(TRAINING)
    temporary.mkdir()
    env = {"NEURON_CC_FLAGS": f"--cache_dir='{cache}'", "NEURON_COMPILE_CACHE_URL": tmp_path / "unused"}
    env["TMPDIR"] = temporary

    trial = run([*CLI, "run", "--precompile", "--simulate", "trn1-xla", script, tmp_path], env=env).check()
    graphs = sorted(cache.glob("*/MODULE_*"))
    assert graphs
    assert all((graph / "model.neff").exists() for graph in graphs)
    assert "during the run" not in trial.stderr
    assert (tmp_path / "seen1").read_text() == repr([(True, True)] * 2)
    assert not (tmp_path / "last.pt").exists()
    assert not (tmp_path / "unused").exists()
    assert not list(temporary.glob("neuron-*"))

    for rank in run_script_ranks(script, [env] * 2, tmp_path, preset="trn1-xla"):
        rank.check()
    assert sorted(cache.glob("*/MODULE_*")) == graphs
    assert (tmp_path / "seen1").read_text() == repr([(False, False)] * 2)
    assert (tmp_path / "last.pt").exists()


@pytest.mark.xla
def test_compiling_reports_failures_and_leaves_the_process_as_it_was(tmp_path):
    entry = tmp_path / "neuronxcc-simulated" / "MODULE_1+2"
    entry.mkdir(parents=True)
    (entry / "model.hlo_module.pb").write_text("truncated")
    script = """
    import types
    import torch
    from accelerators import get_device

    device, before = get_device(), dict(os.environ)
    failure = attempt(device.compile_graphs)
    unchanged = os.environ == before

    # Earlier releases keep the function in libneuronxla.
    calls = []
    def parallel_compile(work, cache):
        calls.append([oct(os.stat(work).st_mode & 0o777), cache.url])
    sys.modules["torch_neuronx.parallel_compile.neuron_parallel_compile"] = None
    missing = attempt(device.compile_graphs)
    sys.modules["libneuronxla.neuron_parallel_compile"] = types.SimpleNamespace(parallel_compile=parallel_compile)
    del os.environ["NEURON_COMPILE_CACHE_URL"]
    device.compile_graphs()
    started = sys.modules["torch_xla"]._XLAC._xla_runtime_is_initialized()
    report(failure=failure, unchanged=unchanged, missing=missing, calls=calls, started=started)
    """
    rank_with_one_core = torchrun_env(job(1, 2, address="127.0.0.1")) | {VISIBLE: 3}
    (result,) = run_simulated("trn1-xla", script, rank_with_one_core | {"NEURON_COMPILE_CACHE_URL": tmp_path})
    assert "failed on 1 of" in result["failure"]
    assert str(tmp_path) in result["failure"]
    assert "one Neuron release" in result["missing"]
    assert result["calls"] == [["0o700", "/var/tmp/neuron-compile-cache"]]
    assert (result["unchanged"], result["started"]) == (True, False)

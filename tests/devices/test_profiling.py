"""`profile` and `counters` on every stack."""

import importlib
import json
import os
from pathlib import Path

import pytest
import torch

from accelerators import ArgumentError, BaseDevice, Host, Probe, Status, UnsupportedError, get_device
from accelerators.protocol import Counters
from support.ranks import EAGER_PRESETS, PRESETS, on_ranks

EAGER_IN_CI = ("gaudi3-eager", "trn2-native", "tpu-v6e-native")


def train(device, rows):
    model = device.to(torch.nn.Sequential(torch.nn.Linear(4, 3), torch.nn.GELU()))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    seen = []
    for count in rows:
        model(device.to(torch.ones(count, 4))).sum().backward()
        device.step(optimizer, zero_grad=True)
        seen.append(device.counters().compilations)
    return seen


@on_ranks("cpu", *EAGER_IN_CI, "trn1-xla", full=PRESETS)
def test_each_rank_and_each_use_gets_its_own_trace_even_if_the_block_raises(device, group, preset, tmp_path):
    folder, data = tmp_path / "new" / "my traces", device.to(torch.ones(3, 3))
    with device.profile(folder):
        data = data @ data
    with pytest.raises(KeyError, match="lost"), device.profile(str(folder)):
        data.sigmoid().cpu()
        raise KeyError("lost")
    group.barrier()
    assert set(os.listdir(folder)) == {f"rank{rank}-{use}" for rank in range(group.world_size) for use in (1, 2)}
    first, second = (folder / f"rank{group.rank}-{use}" for use in (1, 2))
    if device.device_type == "xla":
        # Nothing reads the product, so only the wait at the block's end can have run it.
        for use in (first, second):
            (trace,) = use.rglob("*.xplane.pb")
            assert b"Execute" in trace.read_bytes()
        return
    traces = [json.loads(next(use.rglob("trace.json")).read_text()) for use in (first, second)]
    names = [{event.get("name") for event in trace["traceEvents"]} for trace in traces]
    assert [("aten::mm" in each, "aten::sigmoid" in each) for each in names] == [(True, False), (False, True)]
    assert traces[0].get("simulated_device") == ("hpu" if device.name == "hpu" else None)
    assert len(list(first.rglob("*.xplane.pb"))) == (device.name == "tpu")


@on_ranks("trn2-native", "tpu-v6e-native")
def test_a_path_that_the_vendor_would_misread_is_refused(device, tmp_path):
    with pytest.raises(ArgumentError, match="without"), device.profile(tmp_path / "lr=1,bs=2;a"):
        pass


@on_ranks("trn1-xla", full="tpu-v4-xla")
def test_changing_shapes_show_on_torch_xla_and_a_steady_loop_does_not(device):
    seen = train(device, [5, 5, 5, 5, 5, 6, 7, 9])
    assert 0 < seen[2] == seen[3] == seen[4] < seen[5] < seen[6] < seen[7]


@on_ranks("trn1-xla", full="tpu-v4-xla")
def test_a_fallback_is_named_and_counted_on_torch_xla(device):
    data, before = device.to(torch.tensor([0.0, 1.0, 2.0])), device.counters().cpu_fallbacks
    data.nonzero(), data.nonzero(), (data + 1).cpu()
    after = device.counters().cpu_fallbacks
    added = {name: count - before.get(name, 0) for name, count in after.items() if count != before.get(name)}
    assert added == {"aten::nonzero": 2}


@on_ranks("cpu", *EAGER_IN_CI, preload="torch._dynamo", world_size=1)
def test_each_graph_of_torch_compile_is_counted(device):
    options = {"backend": "eager"} if device.name == "cpu" else {}
    function = device.compile(lambda data: data.sin() + 1, dynamic=False, **options)
    start, seen = device.counters().compilations, []
    for rows in (2, 2, 3):
        function(device.to(torch.ones(rows)))
        seen.append(device.counters().compilations - start)
    assert seen == [1, 1, 2]


@on_ranks("cpu", *EAGER_IN_CI, full=EAGER_PRESETS)
def test_fallbacks_are_a_copy_of_what_the_stack_tells(device, monkeypatch):
    before = device.counters().cpu_fallbacks
    if device.name == "hpu":
        metric = importlib.import_module("habana_frameworks.torch.hpu.metrics").metric_global("cpu_fallback")
        monkeypatch.setitem(dict(metric.stats())["FallbackOps"], "erfinv", 3)
    elif device.name == "neuron":
        monkeypatch.setattr("torch_neuronx._fallback_ops", {"aten::erfinv"})
    expected = {"cpu": {}, "hpu": {"erfinv": 3}, "neuron": {"aten::erfinv": 1}, "tpu": None}[device.name]
    assert (device.counters().cpu_fallbacks, bool(before)) == (expected, False)


@on_ranks("trn2-native")
def test_neuron_gives_no_count_while_its_metrics_are_off(device, monkeypatch):
    monkeypatch.setattr("torch_neuronx.metrics._enabled", False)
    assert device.counters().compilations is None


@pytest.mark.parametrize("folder", ["gs://bucket/traces", None, __file__, Path(__file__, "below")])
def test_a_folder_that_cannot_hold_a_trace_is_refused(folder):
    with pytest.raises(ArgumentError, match="Give"), get_device("cpu").profile(folder):
        pass


def test_a_second_profiler_is_refused_and_the_first_keeps_its_trace(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    device = get_device("cpu")
    with device.profile("~"), pytest.raises(ArgumentError, match="already running"), device.profile(tmp_path):
        pass
    with torch.profiler.profile(), pytest.raises(ArgumentError, match="already running"), device.profile(tmp_path):
        pass
    assert [path.relative_to(tmp_path).as_posix() for path in tmp_path.glob("rank*/*")] == ["rank0-1/trace.json"]


@on_ranks("cpu", world_size=1, fresh=True)
def test_a_plugin_that_declares_nothing_tells_nothing(tmp_path):
    class Plain(BaseDevice):
        name, device_type, distributed_backend = "plain", "cpu", "gloo"

        def probe(self):
            return Probe(Status.available, 1)

    device = Plain(Host.current())
    assert device.counters() == Counters(None, None)
    with pytest.raises(UnsupportedError, match=r"'profile'.*torch\.profiler"):
        device.profile(tmp_path)

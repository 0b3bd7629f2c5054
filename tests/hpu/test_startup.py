"""What can happen between the start of a process and the claim of its card, on the simulated machines."""

import json
import textwrap

import pytest

from accelerators import get_device
from support.hpu import simulate
from support.mpi import OPENMPI
from support.processes import free_port, python, rank_env, require_programs, run
from support.ranks import forked

pytestmark = pytest.mark.presets

_PRELUDE = """
import json, os, warnings
from accelerators import AcceleratorError, Ranks, get_device
from accelerators_hpu import configure

def refusal(function, *args, **options):
    try:
        function(*args, **options)
    except AcceleratorError as error:
        return f"{type(error).__name__}: {error}"

def report(*facts):
    os.write(1, json.dumps(facts, default=str).encode() + b"\\n")

device = get_device()
"""


def script(body):
    return _PRELUDE + textwrap.dedent(body)


def draw_after_an_early_and_a_late_seed():
    import torch

    torch.manual_seed(5)
    device = get_device()
    early = torch.rand(4, device=device.torch_device).tolist()
    device.manual_seed(5)
    return early, torch.rand(4, device=device.torch_device).tolist()


def test_a_seed_from_before_the_bridge_was_loaded_reaches_the_card():
    early, late = forked(draw_after_an_early_and_a_late_seed, preset="gaudi2-lazy")
    assert early == late


def test_settings_that_come_too_late_are_refused():
    body = """
        import torch
        late_list = refusal(configure, bf16_ops=["mm"])
        os.environ["PT_HPU_LAZY_MODE"] = "1"
        late_mode = refusal(device.activate)
        del os.environ["PT_HPU_LAZY_MODE"]
        wrapped = torch.tensor(2**40 + 6).to("hpu").item()
        os.environ.update(PT_ENABLE_INT64_SUPPORT="1", HABANA_VISIBLE_MODULES="4,5")
        late_module = refusal(device.activate)
        del os.environ["HABANA_VISIBLE_MODULES"]
        late_int64 = refusal(device.activate)
        os.environ["PT_ENABLE_INT64_SUPPORT"] = "0"
        report(late_list, late_mode, wrapped, late_module, late_int64, refusal(device.activate))
    """
    (found,) = simulate("gaudi3-eager", script(body), {"PT_ENABLE_INT64_SUPPORT": 0})
    late_list, late_mode, wrapped, late_module, late_int64, consistent = found
    assert "ArgumentError: It is too late" in late_list
    assert "already loaded in eager mode" in late_mode
    assert wrapped == 6
    assert "PlacementError: This process already holds the first Gaudi card" in late_module
    assert "stores int64 as int32" in late_int64
    assert consistent is None


def test_lists_and_untidy_switches_reach_the_vendor():
    body = """
        configure(bf16_ops=["mm\\r", "adddmm"], fp32_ops=["linear "])
        with warnings.catch_warnings(record=True) as caught:
            device.activate()
        import torch
        from habana_frameworks.torch.utils.internal import is_lazy
        data = torch.ones(2, 2, device="hpu")
        with device.autocast():
            results = data.mm(data), torch.nn.functional.linear(data.bfloat16(), data), data.softmax(0)
        messages = " ".join(str(each.message) for each in caught)
        report([each.dtype for each in results], messages, is_lazy(), os.environ["HLS_MODULE_ID"], "RANK" in os.environ)
    """
    env = {"PT_HPU_LAZY_MODE": "0\r", "HABANA_VISIBLE_MODULES": "5, 4"}
    ((dtypes, warned, *rest),) = simulate("gaudi2-lazy", script(body), env, interpreter=True)
    assert dtypes == ["torch.bfloat16", "torch.float32", "torch.float32"]
    assert "no operator named adddmm," in warned
    assert rest == [False, "5", False]


def test_two_ranks_on_one_card_are_told_why(tmp_path):
    body = """
        os.environ["PT_ENABLE_INT64_SUPPORT"] = "1"
        at_the_rendezvous = refusal(device.init_process_group)
        import torch
        store = torch.distributed.FileStore(os.environ["STORE"], 2)
        alone = refusal(device.activate)
        store.set(os.environ["RANK"], "tried")
        store.wait(["0", "1"])
        report(at_the_rendezvous, alone or device.to(torch.tensor(2**40)).item())
    """
    env = {"HLS_MODULE_ID": 3, "HABANA_VISIBLE_MODULES": "2,3", "STORE": tmp_path / "store"}
    winner, loser = sorted(simulate("gaudi2-lazy", script(body), env, env), key=lambda found: str(found[1]))
    for at_the_rendezvous, _ in (winner, loser):
        assert "PlacementError" in at_the_rendezvous
        assert "HLS_MODULE_ID=3" in at_the_rendezvous
    assert winner[1] == 2**40
    assert "could not claim module 3" in loser[1]


def test_a_rank_that_is_shown_only_its_own_module_can_import_torch_through_the_plugin():
    body = """
        report(str(device.torch_device), os.environ["HLS_MODULE_ID"])
    """
    env = rank_env(1, 2, free_port()) | {"HABANA_VISIBLE_MODULES": 2}
    assert simulate("gaudi3-eager", script(body), env, interpreter=True) == [["hpu:0", "2"]]


def test_under_mpirun_with_torch_imported_first():
    body = """
        import torch
        written = [os.environ[name] for name in ("MASTER_ADDR", "MASTER_PORT", "WORLD_SIZE")]
        with device.init_process_group() as group:
            total = group.all_reduce(device.to(torch.tensor(2**24 + group.rank))).item()
            report(os.environ["HLS_MODULE_ID"], written, group.ranks.launcher, group.ranks.master_port != 12345, total)
    """
    require_programs(OPENMPI[0])
    env = {"ACCELERATORS_SIMULATE": "gaudi3-eager", "HABANA_VISIBLE_MODULES": "4,7"}
    lines = run([*OPENMPI, "-n", 2, *python(script(body))], env=env).check().stdout.splitlines()
    common = [["localhost", "12345", "2"], "openmpi", True, 2**25 + 1]
    assert sorted(map(json.loads, lines)) == [["4", *common], ["7", *common]]


def test_a_lone_process_in_intels_container_passes_over_a_busy_card():
    body = """
        from accelerators_hpu.simulation.habana import _native
        tried = []
        _native.claim = lambda card: tried.append(card) or card != "Gaudi module 0"
        device.activate()
        report(tried, os.environ.get("HLS_MODULE_ID"))
    """
    (found,) = simulate("gaudi3-eager", script(body), {"HABANA_VISIBLE_MODULES": "0,1,2,3,4,5,6,7"})
    assert found == [["Gaudi module 0", "Gaudi module 1"], None]

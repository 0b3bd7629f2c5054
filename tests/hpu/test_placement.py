"""From local rank to module id, and ranks that the vendor's import must not change."""

import contextlib
import sys
import warnings

import pytest
from hypothesis import given
from hypothesis import strategies as st

from accelerators import AcceleratorError, DeviceUnavailableError, Peer, PlacementError, Ranks, get_ranks
from support.hpu import address, attribute, hpu, local, machine

pytestmark = pytest.mark.filterwarnings("error")

SHUFFLED = [0, 4, 1, 5, 2, 6, 3, 7]
SLURM = {
    "SLURM_JOB_ID": "77",
    "SLURM_STEP_ID": "0",
    "SLURM_STEP_NUM_TASKS": "4",
    "SLURM_NTASKS": "4",
    "SLURM_PROCID": "3",
    "SLURM_LOCALID": "1",
    "SLURM_NODEID": "1",
    "SLURM_STEP_NODELIST": "g[1-2]",
    "SLURM_STEP_TASKS_PER_NODE": "2(x2)",
}
FILLED_IN = {"MASTER_ADDR": "localhost", "MASTER_PORT": "12345"}


def modules_of(device, size, launcher="slurm"):
    return [int(device.place(local(rank, size, launcher)).env["HLS_MODULE_ID"]) for rank in range(size)]


def test_every_rank_has_index_zero_and_its_own_module():
    placement = hpu(modules=SHUFFLED).place(local(1, 2))
    assert (placement.device, placement.physical, placement.env) == ("hpu:0", "1", {"HLS_MODULE_ID": "1"})
    assert placement.unique_id == address(2)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, list(range(8))),
        ({"granted": [6, 1]}, [3, 4]),
        ({"granted": [4, 6], "HABANA_VISIBLE_MODULES": "2,3"}, [2, 3]),
        ({"HABANA_VISIBLE_MODULES": "7,2,5"}, [7, 2, 5]),
        ({"HABANA_VISIBLE_MODULES": "6"}, [6]),
        ({"HLS_MODULE_ID": "6"}, [6]),
        ({"HLS_MODULE_ID": ""}, [0, 1]),
        ({"modules": [None] * 4}, [0, 1, 2, 3]),
        ({"modules": [0, 0]}, [0, 1]),
        ({"modules": [None] * 2, "HABANA_VISIBLE_MODULES": "4,5"}, [4, 5]),
    ],
)
def test_local_ranks_take_the_visible_modules_in_order(options, expected):
    assert modules_of(hpu(**{"modules": SHUFFLED} | options), len(expected)) == expected


def test_an_untidy_list_is_rewritten_for_the_vendor():
    env = hpu(HABANA_VISIBLE_MODULES=" 4, 5,\r\n").place(local(1, 2)).env
    assert env == {"HLS_MODULE_ID": "5", "HABANA_VISIBLE_MODULES": "4,5"}


def test_a_worker_shown_one_module_takes_it_whatever_its_local_rank():
    assert hpu(HABANA_VISIBLE_MODULES=6).place(local(3, 4)).physical == "6"


@pytest.mark.parametrize(
    ("options", "ranks", "error", "message"),
    [
        ({"HABANA_VISIBLE_MODULES": "0,1,2"}, local(0, 4), PlacementError, "4 ranks.*3 are.*HABANA_VISIBLE_MODULES"),
        ({"granted": [0, 1]}, local(2, 3), PlacementError, "3 ranks.*2 are visible"),
        ({}, Ranks(1, 2), PlacementError, "no local rank"),
        ({"granted": [2, 3], "HLS_MODULE_ID": 0}, Ranks(), PlacementError, "HLS_MODULE_ID=0.*2,3"),
        ({"packages": {}, "HLS_MODULE_ID": 0}, Ranks(), DeviceUnavailableError, "habana-torch-plugin"),
    ],
)
def test_impossible_placements_are_refused(options, ranks, error, message):
    with pytest.raises(error, match=message):
        hpu(**options).place(ranks)


def test_a_failed_card_is_left_out_with_a_warning():
    device = hpu(files={attribute(1, "status"): "Disabled\n"})
    assert device.probe().count == 7
    with pytest.warns(UserWarning, match="accel1 as 'Disabled'"):
        assert modules_of(device, 2) == [0, 2]


def test_a_module_id_that_torchrun_copied_to_every_rank_is_ignored():
    with pytest.warns(UserWarning, match="HLS_MODULE_ID=0 is ignored: every rank"):
        assert modules_of(hpu(HLS_MODULE_ID=0), 3, "torchrun") == [0, 1, 2]


def test_the_visible_list_wins_over_a_module_id():
    with pytest.warns(UserWarning, match="does not list it"):
        assert modules_of(hpu(HLS_MODULE_ID=0, HABANA_VISIBLE_MODULES=5), 1) == [5]


@pytest.mark.parametrize(("launcher", "initial_env"), [("slurm", {"HLS_MODULE_ID": "6"}), ("torchrun", {})])
def test_a_module_id_that_a_wrapper_or_the_script_chose_is_kept(launcher, initial_env):
    placement = hpu(HLS_MODULE_ID=6, LOCAL_RANK=1, initial_env=initial_env).place(local(1, 2, launcher))
    assert placement.physical == "6"
    assert "HLS_MODULE_ID=6" in placement.unique_id


def test_the_module_id_that_the_vendor_guessed_is_replaced():
    device = hpu(granted=[1, 2], LOCAL_RANK=1, HLS_MODULE_ID=1, initial_env={"LOCAL_RANK": "1"})
    assert device.place(local(1, 2)).physical == "2"


def test_the_address_that_the_vendor_wrote_is_disowned():
    ranks = get_ranks(host=machine(**SLURM, **FILLED_IN, initial_env=SLURM))
    assert ranks == get_ranks(host=machine(**SLURM))
    assert ranks.master_addr == "g1"


@pytest.mark.parametrize(
    "options",
    [
        SLURM | FILLED_IN,
        SLURM | FILLED_IN | {"initial_env": SLURM, "packages": {}},
        FILLED_IN | {"RANK": 1, "WORLD_SIZE": 2, "initial_env": {}},
    ],
    ids=["set at the start", "no bridge", "script with its own ranks"],
)
def test_the_same_address_from_the_user_is_kept(options):
    warnings.filterwarnings("ignore", "This job spans several nodes")
    ranks = get_ranks(host=machine(**options))
    assert (ranks.master_addr, ranks.master_port) == ("localhost", 12345)


def test_ranks_that_the_vendor_copied_from_mpi_are_disowned():
    mpi = {f"OMPI_COMM_WORLD_{name}": value for name, value in {"RANK": "1", "SIZE": "2", "LOCAL_RANK": "1"}.items()}
    mpi["OMPI_COMM_WORLD_LOCAL_SIZE"] = "2"
    host = machine(**mpi, **FILLED_IN, RANK=1, LOCAL_RANK=1, WORLD_SIZE=2, initial_env=mpi)
    assert get_ranks(host=host) == get_ranks(host=machine(**mpi))


@given(
    st.dictionaries(
        st.sampled_from(
            ["HABANA_VISIBLE_MODULES", "HLS_MODULE_ID", "PT_HPU_LAZY_MODE", "PT_ENABLE_INT64_SUPPORT", "LOCAL_RANK"]
        ),
        st.text("0123,- \r\u0663\u00b2", max_size=6) | st.text() | st.just("9" * 5000),
    )
)
def test_any_variables_give_a_module_or_our_error(env):
    device = hpu(modules=range(3), **env)
    assert "The probe of" not in (device.probe().reason or "")
    assert device.dtypes.autocast == "bfloat16"
    with contextlib.suppress(AcceleratorError), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        assert device.place(local(1, 2)).physical in ("0", "1", "2")


@pytest.mark.parametrize(
    ("options", "module"),
    [
        ({"HABANA_VISIBLE_MODULES": "0,1,2,3,4,5,6,7"}, None),
        ({"granted": [2, 3], "HABANA_VISIBLE_MODULES": "2,3"}, None),
        ({"HABANA_VISIBLE_MODULES": "2,3"}, "2"),
        ({"granted": [2, 3], "HABANA_VISIBLE_MODULES": "3,2"}, "3"),
        ({"granted": [2, 3], "HABANA_VISIBLE_MODULES": "2,3", "HLS_MODULE_ID": 3}, "3"),
    ],
)
def test_a_lone_process_takes_any_free_card_if_the_list_is_just_the_containers(options, module):
    placement = hpu(**options).place(Ranks())
    assert (placement.env.get("HLS_MODULE_ID"), placement.physical) == (module, module or "any")


def agree_between_hosts(monkeypatch, *hosts):
    """Each host has two ranks, and is given as the name of its outward interface and its variables."""
    peers = []
    for node, (interface, env) in enumerate(hosts):
        own = f"192.0.2.{node + 1}"
        found = {"127.0.0.1": "lo", "198.51.100.1": "virbr0", own: interface}
        monkeypatch.setattr("accelerators_hpu._hosts.interfaces", found.copy)
        for index in range(2):
            ranks = Ranks(2 * node + index, 2 * len(hosts), index, 2, node)
            peers.append(Peer(ranks, own, 1, hpu(**env).share(ranks)))
    return hpu().agree(peers)


def test_hccl_is_given_the_interfaces_of_the_rendezvous_unless_the_user_chose(monkeypatch):
    name = "HCCL_SOCKET_IFNAME"
    assert agree_between_hosts(monkeypatch, ("eth1", {}), ("ens5", {}), ("eth1", {})) == {name: "ens5,eth1"}
    assert agree_between_hosts(monkeypatch, ("eth1", {}), ("eth1", {name: "ib0"})) == {}
    assert agree_between_hosts(monkeypatch, ("eth1", {})) == {}


@pytest.mark.skipif(sys.platform != "linux", reason="asks Linux for addresses")
def test_the_real_interfaces_are_listed():
    from accelerators_hpu._hosts import interfaces

    assert interfaces()["127.0.0.1"] == "lo"


def test_hosts_with_different_modules_give_a_warning(monkeypatch):
    with pytest.warns(UserWarning, match="modules 0,1, but host 1 uses 0,2"):
        agree_between_hosts(monkeypatch, ("eth0", {}), ("eth0", {"granted": [0, 2]}))

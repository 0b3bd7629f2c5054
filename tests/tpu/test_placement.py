"""Which chip each rank gets, and the variables that make the ranks one slice."""

import pytest

from accelerators import DeviceUnavailableError, Peer, PlacementError, Ranks
from support.tpu import NATIVE, XLA, job, snapshot, tpu, tpu_on

pytestmark = pytest.mark.quick

STACKS = {
    "xla": (XLA, "TPU_PROCESS_BOUNDS", "TPU_PROCESS_ADDRESSES"),
    "native": (NATIVE, "TORCH_TPU_TOPOLOGY", "TORCH_TPU_SLICEBUILDER_ADDRESSES"),
}
TWO_HOSTS = {"TPU_HOST_BOUNDS": "1,1,2", "TPU_CHIPS_PER_HOST_BOUNDS": "2,2,1"}
on_both_stacks = pytest.mark.parametrize(("packages", "topology", "addresses"), STACKS.values(), ids=STACKS)


def agree(devices, per_host=None, network="10.0.0."):
    """What the ranks agree on. Host n has the address n in the network, and rank r the port 9000 + r."""
    everyone = [job(rank, len(devices), per_host) for rank in range(len(devices))]
    peers = [
        Peer(ranks, f"{network}{ranks.node_rank}", 9000 + ranks.rank, device.share(ranks))
        for ranks, device in zip(everyone, devices, strict=True)
    ]
    return devices[0].agree(peers)


@on_both_stacks
def test_each_rank_sees_its_own_chip_as_index_zero(packages, topology, addresses):
    device = tpu("v6e", packages=packages)
    placements = [device.place(job(rank, 4)) for rank in range(4)]
    assert {each.device for each in placements} == {f"{device.device_type}:0"}
    assert len({each.unique_id for each in placements}) == 4
    for chip, each in zip("0123", placements, strict=True):
        assert each.physical == each.env["TPU_VISIBLE_CHIPS"] == each.env["TPU_VISIBLE_DEVICES"] == chip
        assert each.env[topology] == "2,2,1"
    assert agree([device] * 4)[addresses] == "localhost:9000,localhost:9001,localhost:9002,localhost:9003"


@on_both_stacks
def test_a_list_of_chips_is_indexed_into(packages, topology, addresses):
    placement = tpu("v5p", packages=packages, TPU_VISIBLE_CHIPS="2,3").place(job(1, 2))
    assert (placement.physical, placement.env[topology]) == ("3", "1,2,1")


@on_both_stacks
def test_the_chip_that_ray_assigned_is_kept(packages, topology, addresses):
    ray = {"TPU_HOST_BOUNDS": "1,1,1", "TPU_CHIPS_PER_HOST_BOUNDS": "1,1,1"}
    device = tpu("v6e", packages=packages, TPU_VISIBLE_CHIPS=2, TPU_VISIBLE_DEVICES=2, **ray)
    assert (device.place(job(1, 4)).physical, device.place(job(1, 4)).env[topology]) == ("2", "2,2,1")
    two_cores = tpu("7x", 8, packages=packages, TPU_VISIBLE_CHIPS=2, TPU_VISIBLE_DEVICES=5, **ray)
    assert two_cores.place(job(0, 8)).env["TPU_VISIBLE_CHIPS"] == "5"
    in_slice = tpu("v6e", packages=packages, TPU_VISIBLE_CHIPS=2, TPU_TOPOLOGY="4x4", **ray)
    assert in_slice.place(job(5, 16, 4)).env[topology] == "4,4,1"


@on_both_stacks
@pytest.mark.parametrize(
    ("generation", "chips", "size", "choices"),
    [
        ("v6e", 4, 2, "1 or 4"),
        ("v5e", 8, 6, "1, 4 or 8"),
        ("v5p", 4, 3, "1, 2 or 4"),
        ("v5p", 4, 8, "1, 2 or 4"),
        ("v6e", 1, 4, "1"),
    ],
)
def test_an_impossible_count_is_told_the_possible_ones(packages, topology, addresses, generation, chips, size, choices):
    with pytest.raises(PlacementError, match=rf"{size} processes .* Start {choices}\.$"):
        tpu(generation, chips, packages=packages).place(job(0, size))


@pytest.mark.parametrize("generation", ["v2", "v3"])
def test_v2_and_v3_take_one_process(generation):
    assert tpu(generation).place(Ranks()).env["TPU_PROCESS_BOUNDS"] == "1,1,1"
    with pytest.raises(PlacementError, match=f"On TPU {generation} .* Start one process"):
        tpu(generation).place(job(0, 4))


@on_both_stacks
def test_several_hosts_take_the_shape_of_their_slice(packages, topology, addresses):
    device = tpu("v5p", packages=packages, **TWO_HOSTS)
    assert (device.place(job(6, 8, 4)).physical, device.place(job(6, 8, 4)).env[topology]) == ("2", "2,2,2")
    assert agree([device] * 8, 4)[addresses].split(",")[3:5] == ["10.0.0.0:9003", "10.0.0.1:9004"]
    assert device.place(job(0, 4)).env[topology] == "2,2,1"
    assert tpu("7x", 8, packages=packages, TPU_TOPOLOGY="2x2x2").place(job(9, 16, 8)).env[topology] == "2,2,2,2"


@on_both_stacks
def test_several_hosts_must_fill_a_known_slice(packages, topology, addresses):
    with pytest.raises(PlacementError, match="Start 4 on each of 2 hosts"):
        tpu("v5p", packages=packages, **TWO_HOSTS).place(job(0, 2, 1))
    unknown = {"TPU_SKIP_MDS_QUERY": 1, "TPU_ACCELERATOR_TYPE": "v5p-16"}
    with pytest.raises(PlacementError, match=f"set {topology}"):
        tpu("v5p", packages=packages, **unknown).place(job(0, 8, 4))
    assert tpu("v5p", packages=packages, **unknown, **{topology: "2x2x2"}).place(job(0, 8, 4)).env[topology] == "2,2,2"


def test_torch_xla_is_left_to_ask_the_metadata_server_about_a_slice_that_no_variable_describes():
    assert "TPU_PROCESS_BOUNDS" not in tpu().place(job(0, 8, 4)).env
    assert agree([tpu()] * 8, 4) == {}


def test_tasks_follow_the_worker_ids_where_the_launcher_orders_hosts_otherwise():
    hosts = [tpu(**TWO_HOSTS, TPU_WORKER_HOSTNAMES="a,b", TPU_WORKER_ID=worker) for worker in (1, 0)]
    assert hosts[0].place(job(1, 8, 4)).env["CLOUD_TPU_TASK_ID"] == "5"
    assert hosts[0].place(job(1, 4)).env["CLOUD_TPU_TASK_ID"] == "1"
    assert agree([hosts[0]] * 4 + [hosts[1]] * 4, 4)["TPU_PROCESS_ADDRESSES"].split(",")[5] == "10.0.0.0:9001"
    with pytest.raises(PlacementError, match="its own TPU_WORKER_ID"):
        agree([hosts[0]] * 8, 4)


@pytest.mark.parametrize(
    ("packages", "variables"),
    [
        (XLA, {"TPU_PROCESS_ADDRESSES": "a:8476,b:8476", "TPU_PROCESS_PORT": "8476"}),
        (XLA, {"TPU_PROCESS_BOUNDS": "1,1,1", "TPU_CHIPS_PER_PROCESS_BOUNDS": "2,2,1"}),
        (NATIVE, {"TORCH_TPU_TOPOLOGY": "2,4,1"}),
        (NATIVE, {"TORCH_TPU_SLICEBUILDER_ADDRESSES": "a:1,a:1,a:2,a:3"}),
        (NATIVE, {"TORCH_TPU_SLICEBUILDER_ADDRESSES": "[::1]:1,[::1]:2,[::1]:3,[::1]:4"}),
    ],
)
@pytest.mark.parametrize("rank", [0, 3])
def test_variables_that_describe_another_job_are_all_named(packages, variables, rank):
    with pytest.raises(PlacementError) as refusal:
        tpu("v6e", packages=packages, **variables).place(job(rank, 4))
    assert set(str(refusal.value).partition("Run: unset ")[2].split()) == set(variables)


def test_kaggles_variables_suit_one_process():
    assert tpu("v3", TPU_PROCESS_ADDRESSES="local", CLOUD_TPU_TASK_ID=0).place(Ranks()).physical == "0"


def test_kaggles_variables_are_replaced_for_several_processes():
    device = tpu(TPU_PROCESS_ADDRESSES="local", CLOUD_TPU_TASK_ID=0)
    assert [device.place(job(rank, 4)).env["CLOUD_TPU_TASK_ID"] for rank in range(4)] == list("0123")
    assert agree([device] * 4)["TPU_PROCESS_ADDRESSES"].split(",")[3] == "localhost:9003"


def test_kubernetes_addresses_for_each_host_are_replaced_unless_the_job_has_one_rank_on_each():
    def pod(worker, chips=4, **bounds):
        injected = {"TPU_WORKER_HOSTNAMES": "a,b", "TPU_PROCESS_ADDRESSES": "a:8476,b:8476", "TPU_PROCESS_PORT": 8476}
        return tpu("v5p", chips, TPU_WORKER_ID=worker, **injected, **TWO_HOSTS | bounds)

    assert agree([pod(0)] * 4 + [pod(1)] * 4, 4)["TPU_PROCESS_ADDRESSES"].split(",")[5] == "10.0.0.1:9005"
    assert agree([pod(1)] * 2) == {"TPU_PROCESS_ADDRESSES": "localhost:9000,localhost:9001"}
    alone = pod(1).place(Ranks()).env
    assert (alone["TPU_PROCESS_ADDRESSES"], alone["CLOUD_TPU_TASK_ID"]) == ("localhost:8476", "0")
    small = pod(1, 1, TPU_CHIPS_PER_HOST_BOUNDS="1,1,1")
    assert small.place(job(1, 2, 1)).env["TPU_PROCESS_ADDRESSES"] == "a:8476,b:8476"


@pytest.mark.parametrize(
    ("generation", "size", "topology"), [("v8t", 2, "1,2,1"), ("v8t", 4, "2,2,1"), ("v8i", 4, "2,1,1,2")]
)
def test_v8_takes_several_processes(generation, size, topology):
    device = tpu(generation, packages=NATIVE | {"torch-tpu": "0.3.0"})
    assert device.place(job(1, size)).env["TORCH_TPU_TOPOLOGY"] == topology


def test_torch_tpu_gets_host_names_where_the_hosts_have_ipv6_addresses():
    def entries(addresses, *hosts):
        return agree([host for host in hosts for _ in range(4)], 4, "fd00::")[addresses].split(",")[3:5]

    def listed(packages):
        return [tpu("v5p", packages=packages, TPU_WORKER_HOSTNAMES="a, b", TPU_WORKER_ID=n, **TWO_HOSTS) for n in "01"]

    def named(name):
        machine = snapshot("v5p", packages=NATIVE, **TWO_HOSTS)
        machine["files"]["/proc/sys/kernel/hostname"] = f"{name}\n"
        return tpu_on(machine)

    native = STACKS["native"][2]
    assert entries("TPU_PROCESS_ADDRESSES", *listed(XLA)) == ["[fd00::0]:9003", "[fd00::1]:9004"]
    assert entries(native, *listed(NATIVE)) == ["a:9003", "b:9004"]
    assert entries(native, named("vm-0"), named("vm-1")) == ["vm-0:9003", "vm-1:9004"]
    with pytest.raises(PlacementError, match="Rank 4 has the IPv6 address fd00::1"):
        entries(native, named("vm-0"), named(""))


def test_torch_tpus_ranks_share_one_profile_id():
    variable, plain = "TORCH_TPU_XPROF_SESSION_ID", tpu("v5p", packages=NATIVE)
    assert agree([plain] * 2)[variable].isdecimal()
    assert agree([plain, tpu("v5p", packages=NATIVE, **{variable: "mine"})])[variable] == "mine"


def test_device_paths_would_overrule_the_placement():
    with pytest.raises(PlacementError, match="TPU_VISIBLE_DEVICE_PATHS"):
        tpu(TPU_VISIBLE_DEVICE_PATHS="/dev/accel0").place(job(0, 2))


@on_both_stacks
def test_the_users_addresses_are_kept_if_all_ranks_have_them(packages, topology, addresses):
    device = tpu("v5p", packages=packages, **{addresses: "a:1, a:2"})
    assert device.place(job(1, 2)).env[addresses] == "a:1,a:2"
    assert addresses not in agree([device] * 2)
    with pytest.raises(PlacementError, match=f"{addresses} .* on rank 1"):
        agree([device, tpu("v5p", packages=packages)])


def test_torch_tpu_gets_launch_variables_in_a_world_of_one_only_if_it_will_read_them():
    assert not {"WORLD_SIZE", *STACKS["native"][1:]} & set(tpu("v6e", packages=NATIVE).place(Ranks()).env)
    env = tpu("v6e", packages=NATIVE, WORLD_SIZE=1).place(Ranks()).env
    assert {"RANK", "LOCAL_RANK", "MASTER_ADDR", "MASTER_PORT", *STACKS["native"][1:]} <= set(env)
    assert "TORCH_TPU_TOPOLOGY" not in tpu("7x", 8, packages=NATIVE, WORLD_SIZE=1).place(Ranks()).env


def test_placing_needs_the_local_ranks_and_a_usable_device():
    with pytest.raises(PlacementError, match="LOCAL_WORLD_SIZE"):
        tpu().place(Ranks(1, 4, local_rank=1))
    with pytest.raises(DeviceUnavailableError, match="No TPU"):
        tpu(chips=0).place(Ranks())

"""Which chip each rank gets, and the variables that make the ranks one slice."""

import pytest

from accelerators import DeviceUnavailableError, Peer, PlacementError, Ranks
from support.tpu import NATIVE, XLA, job, tpu

STACKS = {
    "xla": (XLA, "TPU_PROCESS_BOUNDS", "TPU_PROCESS_ADDRESSES"),
    "native": (NATIVE, "TORCH_TPU_TOPOLOGY", "TORCH_TPU_SLICEBUILDER_ADDRESSES"),
}
TWO_HOSTS = {"TPU_HOST_BOUNDS": "1,1,2", "TPU_CHIPS_PER_HOST_BOUNDS": "2,2,1"}
on_both_stacks = pytest.mark.parametrize(("packages", "mesh", "addresses"), STACKS.values(), ids=STACKS)


def meet(devices, per_host=None):
    """What the ranks agree on. Host n has the address 10.0.0.n, and rank r the port 9000 + r."""
    everyone = [job(rank, len(devices), per_host) for rank in range(len(devices))]
    peers = [
        Peer(ranks, f"10.0.0.{ranks.node_rank}", 9000 + ranks.rank, device.share(ranks))
        for ranks, device in zip(everyone, devices, strict=True)
    ]
    return devices[0].agree(peers)


@on_both_stacks
def test_each_rank_sees_its_own_chip_as_index_zero(packages, mesh, addresses):
    device = tpu("v6e", packages=packages)
    placements = [device.place(job(rank, 4)) for rank in range(4)]
    assert {each.device for each in placements} == {f"{device.device_type}:0"}
    assert len({each.unique_id for each in placements}) == 4
    for chip, each in zip("0123", placements, strict=True):
        assert each.physical == each.env["TPU_VISIBLE_CHIPS"] == each.env["TPU_VISIBLE_DEVICES"] == chip
        assert each.env[mesh] == "2,2,1"
    assert meet([device] * 4) == {addresses: "localhost:9000,localhost:9001,localhost:9002,localhost:9003"}


@on_both_stacks
def test_a_list_of_chips_is_indexed_into(packages, mesh, addresses):
    placement = tpu("v5p", packages=packages, TPU_VISIBLE_CHIPS="2,3").place(job(1, 2))
    assert (placement.physical, placement.env[mesh]) == ("3", "1,2,1")


@on_both_stacks
def test_the_chip_that_ray_assigned_is_kept(packages, mesh, addresses):
    ray = {"TPU_HOST_BOUNDS": "1,1,1", "TPU_CHIPS_PER_HOST_BOUNDS": "1,1,1"}
    device = tpu("v6e", packages=packages, TPU_VISIBLE_CHIPS=2, TPU_VISIBLE_DEVICES=2, **ray)
    assert (device.place(job(1, 4)).physical, device.place(job(1, 4)).env[mesh]) == ("2", "2,2,1")
    two_cores = tpu("7x", 8, packages=packages, TPU_VISIBLE_CHIPS=2, TPU_VISIBLE_DEVICES=5, **ray)
    assert two_cores.place(job(0, 8)).env["TPU_VISIBLE_CHIPS"] == "5"
    in_slice = tpu("v6e", packages=packages, TPU_VISIBLE_CHIPS=2, TPU_TOPOLOGY="4x4", **ray)
    assert in_slice.place(job(5, 16, 4)).env[mesh] == "4,4,1"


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
def test_an_impossible_count_is_told_the_possible_ones(packages, mesh, addresses, generation, chips, size, choices):
    with pytest.raises(PlacementError, match=rf"{size} processes .* Start {choices}\.$"):
        tpu(generation, chips, packages=packages).place(job(0, size))


@pytest.mark.parametrize("generation", ["v2", "v3"])
def test_v2_and_v3_take_one_process(generation):
    assert tpu(generation).place(Ranks()).env["TPU_PROCESS_BOUNDS"] == "1,1,1"
    with pytest.raises(PlacementError, match=f"On TPU {generation} .* Start one process"):
        tpu(generation).place(job(0, 4))


@on_both_stacks
def test_several_hosts_take_the_shape_of_their_slice(packages, mesh, addresses):
    device = tpu("v5p", packages=packages, **TWO_HOSTS)
    assert (device.place(job(6, 8, 4)).physical, device.place(job(6, 8, 4)).env[mesh]) == ("2", "2,2,2")
    assert meet([device] * 8, 4)[addresses].split(",")[3:5] == ["10.0.0.0:9003", "10.0.0.1:9004"]
    assert device.place(job(0, 4)).env[mesh] == "2,2,1"
    assert tpu("7x", 8, packages=packages, TPU_TOPOLOGY="2x2x2").place(job(9, 16, 8)).env[mesh] == "2,2,2,2"


@on_both_stacks
def test_several_hosts_must_fill_a_known_slice(packages, mesh, addresses):
    with pytest.raises(PlacementError, match="Start 4 on each of 2 hosts"):
        tpu("v5p", packages=packages, **TWO_HOSTS).place(job(0, 2, 1))
    unknown = {"TPU_SKIP_MDS_QUERY": 1, "TPU_ACCELERATOR_TYPE": "v5p-16"}
    with pytest.raises(PlacementError, match=f"set {mesh}"):
        tpu("v5p", packages=packages, **unknown).place(job(0, 8, 4))
    assert tpu("v5p", packages=packages, **unknown, **{mesh: "2x2x2"}).place(job(0, 8, 4)).env[mesh] == "2,2,2"


def test_torch_xla_is_left_to_ask_the_metadata_server_about_a_slice_that_no_variable_describes():
    assert "TPU_PROCESS_BOUNDS" not in tpu().place(job(0, 8, 4)).env
    assert meet([tpu()] * 8, 4) == {}


def test_tasks_follow_the_worker_ids_where_the_launcher_orders_hosts_otherwise():
    hosts = [tpu(**TWO_HOSTS, TPU_WORKER_HOSTNAMES="a,b", TPU_WORKER_ID=worker) for worker in (1, 0)]
    assert hosts[0].place(job(1, 8, 4)).env["CLOUD_TPU_TASK_ID"] == "5"
    assert hosts[0].place(job(1, 4)).env["CLOUD_TPU_TASK_ID"] == "1"
    assert meet([hosts[0]] * 4 + [hosts[1]] * 4, 4)["TPU_PROCESS_ADDRESSES"].split(",")[5] == "10.0.0.0:9001"
    with pytest.raises(PlacementError, match="its own TPU_WORKER_ID"):
        meet([hosts[0]] * 8, 4)


@pytest.mark.parametrize(
    ("packages", "variables"),
    [
        (XLA, {"TPU_PROCESS_ADDRESSES": "local", "CLOUD_TPU_TASK_ID": "0"}),  # Kaggle
        (XLA, {"TPU_PROCESS_ADDRESSES": "a:8476,b:8476", "TPU_PROCESS_PORT": "8476"}),  # One process per host
        (XLA, {"TPU_PROCESS_BOUNDS": "1,1,1", "TPU_CHIPS_PER_PROCESS_BOUNDS": "2,2,1"}),
        (NATIVE, {"TORCH_TPU_TOPOLOGY": "2,4,1"}),
        (NATIVE, {"TORCH_TPU_SLICEBUILDER_ADDRESSES": "a:1,a:1,a:2,a:3"}),
    ],
)
@pytest.mark.parametrize("rank", [0, 3])
def test_variables_that_describe_another_job_are_all_named(packages, variables, rank):
    with pytest.raises(PlacementError) as refusal:
        tpu("v6e", packages=packages, **variables).place(job(rank, 4))
    assert set(str(refusal.value).partition("Run: unset ")[2].split()) == set(variables)


def test_kaggles_variables_suit_one_process():
    assert tpu("v3", TPU_PROCESS_ADDRESSES="local", CLOUD_TPU_TASK_ID=0).place(Ranks()).physical == "0"


def test_device_paths_would_overrule_the_placement():
    with pytest.raises(PlacementError, match="TPU_VISIBLE_DEVICE_PATHS"):
        tpu(TPU_VISIBLE_DEVICE_PATHS="/dev/accel0").place(job(0, 2))


@on_both_stacks
def test_the_users_addresses_are_kept_if_all_ranks_have_them(packages, mesh, addresses):
    device = tpu("v5p", packages=packages, **{addresses: "a:1, a:2"})
    assert device.place(job(1, 2)).env[addresses] == "a:1,a:2"
    assert meet([device] * 2) == {}
    with pytest.raises(PlacementError, match=f"{addresses} .* on rank 1"):
        meet([device, tpu("v5p", packages=packages)])


def test_torch_tpu_gets_launch_variables_in_a_world_of_one_only_if_it_will_read_them():
    assert not {"WORLD_SIZE", *STACKS["native"][1:]} & set(tpu("v6e", packages=NATIVE).place(Ranks()).env)
    env = tpu("v6e", packages=NATIVE, WORLD_SIZE=1).place(Ranks()).env
    assert {"RANK", "LOCAL_RANK", "MASTER_ADDR", "MASTER_PORT", *STACKS["native"][1:]} <= set(env)
    with pytest.raises(PlacementError, match="without a launcher"):
        tpu("7x", 8, packages=NATIVE, WORLD_SIZE=1).place(Ranks())


def test_placing_needs_the_local_ranks_and_a_usable_device():
    with pytest.raises(PlacementError, match="LOCAL_WORLD_SIZE"):
        tpu().place(Ranks(1, 4, local_rank=1))
    with pytest.raises(DeviceUnavailableError, match="No TPU"):
        tpu(chips=0).place(Ranks())

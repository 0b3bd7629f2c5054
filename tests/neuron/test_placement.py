import warnings

import pytest

from accelerators import Peer, PlacementError, Ranks, RendezvousError, get_ranks
from support.neuron import NATIVE, ROOT, VISIBLE, XLA, job, neuron, torchrun_env

pytestmark = pytest.mark.quick

EFA = {"/dev/infiniband/uverbs0": ""}
both_stacks = pytest.mark.parametrize("packages", [XLA, NATIVE], ids=["xla", "native"])


@both_stacks
@pytest.mark.filterwarnings("ignore:AWS")
@pytest.mark.parametrize(
    ("visible", "cores"),
    [("", "0 1"), ("8-15", "8 9"), ("9,4", "9 4"), ("6,8-9", "6 8")],
)
def test_each_local_rank_takes_one_of_the_visible_cores(packages, visible, cores):
    device = neuron(packages=packages, **{VISIBLE: visible})
    placements = [device.place(job(rank, 8, per_node=2)) for rank in (6, 7)]
    assert [each.physical for each in placements] == [each.env[VISIBLE] for each in placements] == cores.split()
    assert [each.device for each in placements] == (["xla:0"] * 2 if packages is XLA else ["neuron:0", "neuron:1"])
    assert placements[0].unique_id != placements[1].unique_id


@both_stacks
def test_a_process_that_was_given_one_core_keeps_it(packages):
    placement = neuron(packages=packages, **{VISIBLE: 5}).place(job(1, 2))
    assert (placement.physical, placement.device) == ("5", "xla:0" if packages is XLA else "neuron:1")


def test_a_core_is_identified_across_containers():
    def unique_id(rank, **options):
        return neuron(**options).place(job(rank, 2)).unique_id

    assert unique_id(0, **{VISIBLE: 1}) == unique_id(1)
    assert unique_id(0, granted=[0]) != unique_id(0, granted=[1])


def test_more_ranks_than_cores_are_refused():
    with pytest.raises(PlacementError, match=r"8 ranks.* 4 are visible.*NEURON_RT_VISIBLE_CORES='0-3'"):
        neuron(**{VISIBLE: "0-3"}).place(job(0, 8))


@pytest.mark.parametrize("ranks", [Ranks(1, 2), Ranks(1, 2, local_rank=1)])
def test_unknown_local_ranks_are_refused_even_with_one_core(ranks):
    with pytest.raises(PlacementError, match="LOCAL_WORLD_SIZE"):
        neuron(**{VISIBLE: 1}).place(ranks)


@pytest.mark.parametrize(
    ("at_start", "narrowed", "count"),
    [({}, "1", 32), ({VISIBLE: "8-9"}, "9", 2), ({}, "7", 1), ({VISIBLE: "junk"}, "7", 1)],
)
def test_what_importing_torch_xla_wrote_changes_no_decision(at_start, narrowed, count):
    launched = torchrun_env(job(1, 2))
    written = {VISIBLE: narrowed, ROOT: "10.0.0.1:62182", "NEURON_PJRT_PROCESS_INDEX": 1, "NEURON_PJRT_WORLD_SIZE": 2}
    written |= {"PJRT_LOCAL_PROCESS_RANK": 1, "PJRT_LOCAL_PROCESS_COUNT": 2, "PJRT_DEVICE": "NEURON"}
    device = neuron(initial_env=launched | at_start, **launched, **written)
    ranks = get_ranks(host=device.host)
    assert (ranks.launcher, device.probe().count, device.place(ranks).physical) == ("torchrun", count, narrowed)
    assert device.share(ranks) == {ROOT: None}


def test_the_xla_runtime_learns_its_global_rank():
    env = neuron(NEURON_PJRT_WORLD_SIZE=8).place(job(37, 64, per_node=32)).env
    expected = {
        "PJRT_DEVICE": "NEURON",
        "NEURON_PJRT_PROCESS_INDEX": "37",
        "NEURON_PJRT_WORLD_SIZE": "64",
        VISIBLE: "5",
    }
    assert expected.items() <= env.items()


def test_the_process_list_of_torch_xlas_spawn_must_describe_the_job():
    assert "NEURON_PJRT_WORLD_SIZE" not in neuron(NEURON_PJRT_PROCESSES_NUM_DEVICES="1,1").place(job(1, 2)).env
    for listed in ("1", "1,1,1", "32,32", ""):
        with pytest.raises(PlacementError, match="NEURON_PJRT_PROCESSES_NUM_DEVICES"):
            neuron(NEURON_PJRT_PROCESSES_NUM_DEVICES=listed).place(job(1, 2))


def test_a_core_size_from_the_nodes_file_reaches_the_runtime():
    files = {"/opt/aws/neuron/logical_nc_config": "NEURON_LOGICAL_NC_CONFIG=1\n"}
    assert neuron("Trainium2", files=files).place(Ranks()).env["NEURON_LOGICAL_NC_CONFIG"] == "1"


@pytest.mark.parametrize(
    ("options", "per_node", "expected"),
    [
        ({"files": EFA}, 32, {"FI_PROVIDER": "efa", "FI_EFA_USE_DEVICE_RDMA": "1", "FI_EFA_FORK_SAFE": "1"}),
        ({"files": EFA, "FI_EFA_FORK_SAFE": 0}, 32, {"FI_PROVIDER": "efa", "FI_EFA_USE_DEVICE_RDMA": "1"}),
        ({"files": EFA, "FI_PROVIDER": "tcp"}, 32, {}),
        ({"files": EFA}, 64, {}),
        ({}, 32, {}),
    ],
)
def test_efa_is_set_up_only_between_nodes_that_have_it(options, per_node, expected):
    env = neuron("Trainium2", **options).place(job(0, 64, per_node)).env
    assert {name: value for name, value in env.items() if name.startswith("FI_")} == expected


@pytest.mark.parametrize(
    ("chip", "size", "listed"),
    [
        ("Trainium1", 8, True),
        ("Trainium1", 96, True),
        ("Trainium1", 4, True),
        ("Trainium1", 6, False),
        ("Trainium2", 4, True),
        ("Trainium2", 96, False),
        ("Inferentia2", 3, False),
        ("Trainium3", 3, True),
    ],
)
def test_a_world_size_that_aws_does_not_list_only_warns(chip, size, listed):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert neuron(chip).place(job(0, size, min(size, 32))).physical == "0"
    assert [f"has {size} ranks" in str(each.message) for each in caught] == ([] if listed else [True])


@pytest.mark.parametrize(
    ("visible", "size", "warns"),
    [("", 8, False), ("8-15", 8, False), ("2-9", 2, False), ("5", 2, False), ("1-2", 2, True), ("0-2,8", 4, True)],
)
def test_cores_that_are_not_aligned_only_warn(visible, size, warns, recwarn):
    neuron(**{VISIBLE: visible}).place(job(0, size))
    assert [f"multiple of {size}, but {VISIBLE}" in str(each.message) for each in recwarn] == [True] * warns


@pytest.mark.parametrize(("chip", "warns"), [("Trainium1", True), ("Inferentia2", True), ("Trainium2", False)])
def test_the_native_stack_warns_on_chips_that_aws_does_not_list_for_it(chip, warns, recwarn):
    neuron(chip, packages=NATIVE).place(Ranks())
    assert [f"this host has {chip}" in str(each.message) for each in recwarn] == [True] * warns


@pytest.mark.parametrize(
    ("variables", "pin"),
    [({}, None), ({VISIBLE: 3}, None), ({VISIBLE: 40}, "0"), ({VISIBLE: 40, "NEURON_NUMA_PIN": 1}, None)],
)
def test_the_native_stack_is_kept_from_pinning_a_process_beside_another_chip(variables, pin):
    assert neuron("Trainium2", packages=NATIVE, **variables).place(Ranks()).env.get("NEURON_NUMA_PIN") == pin


@pytest.mark.parametrize(
    ("size", "flags", "exported"),
    [(2, "-O1", None), (1, "", "--logical-nc-config=1"), (1, "-O1", "-O1 --logical-nc-config=1"), (1, "-lnc 1", None)],
)
def test_the_compiler_is_told_a_core_size_that_is_not_the_default(size, flags, exported):
    device = neuron("Trainium2", NEURON_LOGICAL_NC_CONFIG=size, NEURON_CC_FLAGS=flags)
    assert device.place(Ranks()).env.get("NEURON_CC_FLAGS") == exported


@pytest.mark.parametrize(
    ("chip", "compiler", "flags", "has_int64"),
    [
        ("Trainium2", "2.27.5334.0", "", False),
        ("Trainium2", "2.28.1.0", "", True),
        ("Trainium2", "2.28.1.0", "--native-int64=default", True),
        ("Trainium2", "2.28.1.0", "--native-int64=disabled", False),
        ("Trainium1", "2.28.1.0", "", False),
    ],
)
def test_int64_follows_the_compilers_default_which_is_then_spelled_out(chip, compiler, flags, has_int64):
    device = neuron(chip, packages=XLA | {"neuronx-cc": compiler}, NEURON_CC_FLAGS=flags)
    assert ("int64" not in device.dtypes.narrowed) == has_int64
    assert device.place(Ranks()).env.get("NEURON_CC_FLAGS", "").endswith("--native-int64=enabled") == has_int64


def test_the_install_command_of_the_xla_stack_pins_its_compiler():
    assert "'neuronx-cc==2.27.*'" in neuron(packages={"torch": "2.9.0"}).probe().remedy


def agreed_root(*options, address="10.0.0.1", per_node=1):
    devices = [(neuron(**each), job(rank, len(options), per_node)) for rank, each in enumerate(options)]
    peers = [Peer(ranks, address, 40000 + ranks.rank, device.share(ranks)) for device, ranks in devices]
    return devices[0][0].agree(peers)[ROOT]


def test_the_root_communicator_is_a_free_port_of_rank_0():
    assert agreed_root({}, {}) == agreed_root({ROOT: ""}, {}) == "10.0.0.1:40000"
    assert agreed_root({}, {}, address="fd00::1") == "[fd00::1]:40000"
    assert agreed_root({ROOT: "localhost:62182", "initial_env": {}}, {}) == "10.0.0.1:40000"


def test_a_users_root_communicator_is_kept():
    assert agreed_root({ROOT: "head:62182"}, {ROOT: "head:62182"}) == "head:62182"
    assert agreed_root({}, {ROOT: " head:41000 ", "initial_env": {}}) == "head:41000"
    assert agreed_root({ROOT: "localhost:41000"}, {}, per_node=2) == "localhost:41000"


@pytest.mark.parametrize(
    ("roots", "message"),
    [
        (("head:1", "head:1", "head:2"), "head:1 on rank 0, but head:2 on rank 2"),
        (("localhost:41000", ""), "other nodes cannot reach"),
        (("", "head:29500"), "on rank 1, but that port is MASTER_PORT"),
    ],
)
def test_a_root_communicator_that_would_hang_the_job_is_refused(roots, message):
    with pytest.raises(RendezvousError, match=message):
        agreed_root(*({ROOT: root} for root in roots))

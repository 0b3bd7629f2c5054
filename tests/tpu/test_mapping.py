"""Our placement against the variables that the real torch_xla writes. Its runtime never starts here."""

import os
from unittest import mock

import pytest

from accelerators import Peer, PlacementError, Ranks
from accelerators.xla import XLADevice
from accelerators_tpu._hardware import _BY_DEVICE_ID
from support.ranks import on_ranks
from support.tpu import job, tpu

without_simulator = on_ranks(None, world_size=1, env={"PJRT_DEVICE": "CPU"})
pytestmark = pytest.mark.xla

SLICES = [  # The type, its generation, devices per host, hosts, and the bounds of hosts and of a host's chips.
    ("v4-8", "v4", 4, 1, "1,1,1", "2,2,1"),
    ("v4-32", "v4", 4, 4, "1,1,4", "2,2,1"),
    ("v5p-16", "v5p", 4, 2, "1,1,2", "2,2,1"),
    ("v5litepod-8", "v5e", 8, 1, "1,1,1", "2,4,1"),
    ("v6e-4", "v6e", 4, 1, "1,1,1", "2,2,1"),
    ("v6e-16", "v6e", 4, 4, "2,2,1", "2,2,1"),
    ("tpu7x-8", "7x", 8, 1, "1,1,1", "2,2,1"),
    ("tpu7x-16", "7x", 8, 2, "1,1,2", "2,2,1"),
]


def offline_vendor(monkeypatch):
    from torch_xla._internal import tpu as vendor

    monkeypatch.setattr(vendor, "_get_metadata", mock.Mock(side_effect=AssertionError("asked the metadata server")))
    return vendor


def written_by(function, env, *args):
    with mock.patch.dict(os.environ, env, clear=True):
        function(*args)
        return {name: value for name, value in os.environ.items() if env.get(name) != value}


def written_by_us(device, ranks, agreed, env):
    def activate():
        placement = device.place(ranks)
        os.environ.update({**placement.env, **agreed})
        with mock.patch.object(XLADevice, "load_runtime"):
            device.load_runtime(ranks, placement)

    return written_by(activate, env)


@without_simulator
def test_every_rank_of_a_slice_gets_what_torch_xla_would_give_it(monkeypatch):
    vendor = offline_vendor(monkeypatch)
    for kind, generation, per_host, hosts, host_bounds, chip_bounds in SLICES:
        names = [f"10.0.0.{host}" for host in range(hosts)]
        pod = {"TPU_SKIP_MDS_QUERY": "true", "TPU_ACCELERATOR_TYPE": kind, "TPU_WORKER_HOSTNAMES": ",".join(names)}
        pod |= {"TPU_HOST_BOUNDS": host_bounds, "TPU_CHIPS_PER_HOST_BOUNDS": chip_bounds}
        # The launcher counts the hosts in the opposite order.
        envs = [pod | {"TPU_WORKER_ID": str(worker)} for worker in reversed(range(hosts))]
        devices = [tpu(generation, per_host, **env) for env in envs]
        everyone = [job(rank, hosts * per_host, per_host) for rank in range(hosts * per_host)]
        peers = [
            Peer(ranks, names[-1 - ranks.node_rank], 8476 + ranks.local_rank, devices[ranks.node_rank].share(ranks))
            for ranks in everyone
        ]
        agreed = devices[0].agree(peers)
        for ranks in everyone:
            env = envs[ranks.node_rank]
            theirs = written_by(vendor.configure_topology, env, ranks.local_rank, per_host)
            ours = written_by_us(devices[ranks.node_rank], ranks, agreed, env)
            assert len(theirs) == 6
            assert {name: ours.get(name) for name in theirs} == theirs, (kind, ranks)


@without_simulator
def test_one_process_gets_what_torch_xla_would_give_it(monkeypatch):
    vendor = offline_vendor(monkeypatch)
    theirs = written_by(vendor.configure_one_chip_topology, {})
    assert len(theirs) == 3
    assert theirs.items() <= written_by_us(tpu(), Ranks(), {}, {}).items()


@without_simulator
def test_we_know_every_chip_that_torch_xla_knows(monkeypatch):
    vendor = offline_vendor(monkeypatch)
    ours = {device_id for device_id, generation in _BY_DEVICE_ID.items() if "xla" in generation.oldest}
    assert ours == set(vendor._TPU_PCI_DEVICE_IDS) - {"0x0056"}  # That one is for its own tests.


@without_simulator
def test_a_slice_that_only_the_metadata_describes(monkeypatch):
    vendor = offline_vendor(monkeypatch)
    metadata = {
        "tpu-env": "ACCELERATOR_TYPE: v4-16\nWORKER_ID: '1'\n"
        "TPU_PROCESS_BOUNDS: 1,1,2\nTPU_CHIPS_PER_PROCESS_BOUNDS: 2,2,1",
        "worker-network-endpoints": "a:0:10.0.0.1,b:1:10.0.0.2",
    }
    with mock.patch.object(vendor, "_get_metadata", metadata.__getitem__):
        ours = written_by_us(tpu(), job(2, 8, 4), {}, {})
        assert (ours["TPU_PROCESS_BOUNDS"], ours["CLOUD_TPU_TASK_ID"], ours["TPU_VISIBLE_CHIPS"]) == ("2,2,2", "6", "2")
        injected = {"TPU_WORKER_HOSTNAMES": "a,b", "TPU_PROCESS_ADDRESSES": "a:8476,b:8476", "TPU_PROCESS_PORT": "8476"}
        replaced = written_by_us(tpu(**injected), job(2, 8, 4), {}, injected)
        assert (replaced["TPU_PROCESS_ADDRESSES"].count(","), replaced["TPU_PROCESS_PORT"]) == (7, "8478")
        with pytest.raises(PlacementError, match="a topology of 2,2,2, but this one has 4 ranks"):
            written_by_us(tpu(), job(2, 4, 2), {}, {})

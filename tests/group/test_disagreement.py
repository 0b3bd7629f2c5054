"""Ranks that make different calls get an error that names both sides: never an abort, and never a mixture."""

import itertools
import os
import pickle
import resource
import weakref

import pytest
import torch

from accelerators import CollectiveError, get_device, save_checkpoint
from accelerators.distributed.collectives.streams import CHUNK_BYTES
from support.ranks import on_ranks, results_of_ranks


def in_main_first(group):
    with group.main_first():
        pass


CALLS = {
    "barrier()": lambda group: group.barrier(),
    "all_reduce(op='sum')": lambda group: group.all_reduce(torch.zeros(1)),
    "all_reduce(op='max')": lambda group: group.all_reduce(torch.zeros(1), "max"),
    "all_reduce(op='mean')": lambda group: group.all_reduce(torch.zeros(10**5), "mean"),
    "all_reduce(op='min')": lambda group: group.all_reduce({}, "min"),
    "all_gather(uneven=False)": lambda group: group.all_gather(1),
    "all_gather(uneven=True)": lambda group: group.all_gather(torch.zeros(0), uneven=True),
    "broadcast(src=0)": lambda group: group.broadcast(torch.zeros(1)),
    "broadcast(src=1)": lambda group: group.broadcast(torch.zeros(1), src=1),
    "broadcast_object(src=0)": lambda group: group.broadcast_object("text"),
    "all_gather_object()": lambda group: group.all_gather_object("text"),
    "split()": lambda group: group.split(0),
    "save_checkpoint()": lambda group: save_checkpoint({}, os.devnull),
}


@on_ranks("gaudi3-eager", quick="cpu")
def test_any_two_calls_are_told_apart(group):
    for pair in itertools.permutations(CALLS, 2):
        with pytest.raises(CollectiveError) as caught:
            CALLS[pair[group.rank]](group)
        for rank, call in enumerate(pair):
            line = CALLS[call].__code__.co_firstlineno
            assert f"rank {rank} called {call} at {__file__}:{line} in <lambda>" in str(caught.value)
        assert ("collective=False" in str(caught.value)) == ("save_checkpoint()" in pair)
    assert group.all_reduce(1) == 2


@on_ranks(quick="cpu")
@pytest.mark.parametrize(
    ("first", "second", "words"),
    [
        ({"loss": 1.0}, {}, ['data["loss"] is a number on rank 0 but missing on rank 1']),
        (torch.tensor(0.5, dtype=torch.float64), torch.tensor(3), ["float64", "int64"]),
        (torch.ones(32, 10), torch.ones(25, 10), ["[32, 10]", "[25, 10]"]),
        (torch.ones(2, 3), torch.ones(3, 2), ["[2, 3]", "[3, 2]"]),
        (torch.ones(0), torch.ones(10**6), ["[0]", "[1000000]"]),
        (torch.ones(0), torch.ones(0, dtype=torch.int8), ["float32", "int8"]),
        (1.0, torch.tensor(1.0), ["a number", "float32"]),
    ],
)
def test_any_difference_in_the_data_is_named(group, first, second, words):
    for call in (group.all_reduce, group.all_gather, group.broadcast):
        with pytest.raises(CollectiveError) as caught:
            call([first, second][group.rank])
        assert all(word in str(caught.value) for word in words), caught.value
        assert ("uneven=True" in str(caught.value)) == (call == group.all_gather)


def enter_main_first_alone():
    with get_device().init_process_group() as group, pytest.raises(CollectiveError, match=r"called main_first\("):
        in_main_first(group) if group.rank else group.barrier()


def test_main_first_is_named():
    results_of_ranks(enter_main_first_alone, 2)


@on_ranks("cpu")
def test_a_path_for_each_rank_is_a_warning(group, tmp_path):
    path = tmp_path / f"shard{group.rank}.pt"
    if group.is_main:
        save_checkpoint({}, path)
    else:
        with pytest.warns(UserWarning, match="shard1.pt, but only rank 0's state is saved"):
            save_checkpoint({}, path)
    assert os.listdir(tmp_path) == ["shard0.pt"]


@on_ranks("gaudi3-eager", "trn1-xla")
def test_device_tensors_do_not_wait_for_the_hosts(device, group, monkeypatch):
    own = device.to(torch.ones(2))
    monkeypatch.setattr(type(group._channels), "host", None)
    assert group.all_reduce(own).tolist() == group.all_reduce({"loss": own})["loss"].tolist() == [2, 2]


class Unloadable:
    def __reduce__(self):
        return int, ("no number",)


@on_ranks("cpu", world_size=3)
def test_large_objects_travel_in_chunks(group):
    def made_by(rank):
        size = [0, CHUNK_BYTES + 7, 2 * CHUNK_BYTES][rank]
        return [bytes([rank]) * size, torch.arange(size // 8), pickle.PickleBuffer(bytearray(b"ab" * size)), rank]

    for rank, found in [*enumerate(group.all_gather_object(made_by(group.rank))), (1, None)]:
        found, expected = found or group.broadcast_object(made_by(group.rank), rank), made_by(rank)
        assert (found[0], found[2], found[3]) == (expected[0], expected[2].raw(), rank)
        assert torch.equal(found[1], expected[1])
    with pytest.raises(CollectiveError, match="from rank 1 cannot be unpickled"):
        group.all_gather_object([Unloadable() if group.rank == 1 else None, bytes(2 * CHUNK_BYTES)])
    assert group.all_reduce(1) == 3


def peak_of_a_gather(kind):
    size = 2**27
    with get_device().init_process_group() as group:
        own = b"x" * size if kind == "bytes" else torch.ones(size, dtype=torch.uint8)
        before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        gathered = group.all_gather_object(own)
        return (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) * 1024 / sum(map(len, gathered))


@pytest.mark.parametrize("kind", ["bytes", "tensor"])
def test_gathering_objects_takes_at_most_twice_the_result(kind):
    assert all(0.9 < peak <= 2 for peak in results_of_ranks(peak_of_a_gather, 2, kind))


@on_ranks("cpu")
def test_the_last_collective_s_buffers_are_freed(group):
    result = group.all_reduce(torch.ones(2**20))
    storage = weakref.ref(result.untyped_storage())
    del result
    group.barrier()  # gloo's own thread lets go a moment after the caller.
    assert storage() is None

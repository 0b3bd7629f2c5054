"""Ways to start torch-tpu's runtime. It starts once per process, so each check runs in a fork."""

import errno
import functools
import multiprocessing
import os
import sys
from concurrent.futures import ProcessPoolExecutor

import pytest
import torch

from accelerators import PlacementError, RendezvousError, get_device
from support.processes import free_port, rank_env
from support.tpu import report, run_checks

FORK = multiprocessing.get_context("fork")
_bodies = {}


def _run(name):
    try:
        _bodies[name]()
    except pytest.fail.Exception as failure:  # It does not pickle.
        raise AssertionError(str(failure)) from None


def forked(check):
    _bodies[check.__name__] = check

    @functools.wraps(check)
    def in_child():
        with ProcessPoolExecutor(1, FORK) as pool:
            pool.submit(_run, check.__name__).result()

    return in_child


def become_rank(rank, size):
    os.environ.update({name: str(value) for name, value in rank_env(rank, size, free_port()).items()})


@forked
def check_plain_torchrun_lacks_the_launch_variables_and_setting_them_later_is_too_late():
    become_rank(0, 1)
    with pytest.raises(RuntimeError, match=r"missing required .* TORCH_TPU_TOPOLOGY"):
        torch.manual_seed(0)
    os.environ.update(TORCH_TPU_TOPOLOGY="1,1,1", TORCH_TPU_SLICEBUILDER_ADDRESSES="localhost:8070")
    with pytest.raises(RuntimeError, match="missing required"):
        torch.ones(1, device="tpu")


def _take_a_chip(rank, port, both_have_tried):
    os.environ.update(OMPI_COMM_WORLD_RANK=str(rank), OMPI_COMM_WORLD_LOCAL_RANK=str(rank), TPU_VISIBLE_DEVICES="0,1")
    os.environ.update(OMPI_COMM_WORLD_SIZE="2", OMPI_COMM_WORLD_LOCAL_SIZE="2", MASTER_PORT=str(port))
    try:
        torch.ones(1, device="tpu")
    except RuntimeError as error:
        sys.exit(errno.EBUSY if "already in use" in str(error) else 1)
    finally:
        both_have_tried.wait()


def check_two_ranks_under_mpirun_both_take_chip_zero():
    port, both_have_tried = free_port(), FORK.Barrier(2, timeout=120)
    ranks = [FORK.Process(target=_take_a_chip, args=(rank, port, both_have_tried)) for rank in range(2)]
    for rank in ranks:
        rank.start()
    for rank in ranks:
        rank.join()
    assert sorted(rank.exitcode for rank in ranks) == [0, errno.EBUSY]


@forked
def check_a_world_of_one_works_under_a_launcher():
    become_rank(0, 1)
    with get_device().init_process_group() as group:
        assert group.all_reduce(torch.ones(1, device="tpu")).item() == 1


@forked
def check_a_runtime_that_already_runs_in_the_right_place_is_kept():
    torch.manual_seed(0)
    assert get_device().to(torch.ones(1)).device == torch.device("tpu:0")


@forked
def check_a_runtime_that_already_runs_on_another_chip_is_refused():
    os.environ["TPU_VISIBLE_CHIPS"] = "2"  # The vendor overwrites this one.
    torch.manual_seed(0)
    with pytest.raises(PlacementError, match=r"already started .* on chip 2.* torch\.manual_seed"):
        get_device().activate()


@forked
def check_several_ranks_must_meet_before_they_use_the_device():
    become_rank(0, 4)
    with pytest.raises(RendezvousError, match="init_process_group"):
        get_device().to(torch.ones(1))


@forked
def check_a_group_that_the_script_started_is_no_meeting():
    become_rank(0, 4)
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    with pytest.raises(RendezvousError, match="have not exchanged their TPU addresses"):
        get_device().to(torch.ones(1))


@forked
def check_one_process_on_a_host_of_a_larger_slice_waits_for_no_other():
    os.environ["TPU_HOST_BOUNDS"] = "2,2,1"
    assert get_device().to(torch.ones(1)).item() == 1


if __name__ == "__main__":
    report(run_checks(globals()))

"""The eager stand-ins have their vendors' streams, and refuse the subgroups that their vendors refuse."""

import pytest
import torch
import torch.distributed as dist

from support.ranks import on_ranks


@on_ranks("trn2-native", "tpu-v6e-native", "gaudi3-eager")
def test_streams_have_the_names_that_all_three_vendors_share(device, group):
    module = torch.get_device_module(device.device_type)
    side = module.Stream(priority=-1)
    assert side != module.default_stream()
    with module.stream(side):
        assert torch.accelerator.current_stream() == side
        module.default_stream().wait_event(side.record_event(module.Event()))
    assert torch.accelerator.current_stream() == module.default_stream()


@on_ranks("tpu-v6e-native")
def test_torch_tpu_keeps_its_current_stream_for_torch(group):
    with pytest.raises(RuntimeError, match="internal to PyTorch"):
        torch.tpu.current_stream()


@on_ranks("tpu-v6e-native")
def test_torch_tpu_cannot_create_siblings_of_different_sizes(group):
    with pytest.raises(RuntimeError, match=r"groups of \[1, 2\]"):
        for members in ([0, 1], [2], [3]):
            dist.new_group(members, use_local_synchronization=True)


@on_ranks("trn2-native")
def test_neurons_barrier_refuses_a_subgroup_but_ours_does_not(device, group):
    subgroups = [dist.new_group([rank]) for rank in range(group.world_size)]
    with pytest.raises(RuntimeError, match="only for default group"):
        dist.barrier(subgroups[group.rank])
    with group.split(group.rank) as alone:
        alone.barrier()
        assert alone.all_reduce(device.to(torch.tensor([2**24 + 1]))).item() == 2**24 + 1


@on_ranks("gaudi2-lazy")
def test_gaudis_new_group_drops_torchs_later_arguments_and_split_does_without_them(device, group):
    with pytest.raises(TypeError, match="group_desc"):
        dist.new_group([0, 1], group_desc="pair")
    with group.split(0) as pair:
        assert pair.all_reduce(device.to(torch.tensor([2**24 + group.rank]))).item() == 2**25 + 1

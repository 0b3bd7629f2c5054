"""`full_state_dict` of an optimizer, and of a module that has a `state_dict` of its own."""

import sys
from pathlib import Path

import pytest
import torch
from torch import nn

from accelerators import load_checkpoint, save_checkpoint
from support.ranks import on_ranks


class Net(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(3, 5), nn.Linear(5, 1))
        for parameter in self.parameters():
            parameter.data = torch.linspace(-1, 1, parameter.numel()).view_as(parameter)

    def state_dict(self):
        return {key: value for key, value in super().state_dict().items() if key != "1.bias"}


def trained(model, inputs):
    optimizer = torch.optim.Adam(model.parameters())
    model(inputs).square().mean().backward()
    optimizer.step()
    return optimizer


@on_ranks("cpu", "trn1-xla")
def test_rank_0_gets_the_state_of_an_unsharded_run(device, group):
    reference, model = Net(), device.shard(Net())
    expected, optimizer = trained(reference, torch.ones(3)), trained(model, device.to(torch.ones(3)))
    weights, state = device.full_state_dict(model), device.full_state_dict(optimizer)
    if group.rank:
        assert weights == state == {}
        return
    torch.testing.assert_close(weights, reference.state_dict())
    torch.testing.assert_close(state["state"], expected.state_dict()["state"])
    assert state["param_groups"] == expected.state_dict()["param_groups"]


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_whole_file_can_be_mapped(tmp_path):
    path = tmp_path / "whole.pt"
    save_checkpoint({"weight": torch.arange(5)}, path)
    for mmap in (False, True):
        state = load_checkpoint(path, mmap=mmap)
        assert state["weight"].tolist() == [0, 1, 2, 3, 4]
        assert (str(path) in Path("/proc/self/maps").read_text()) == mmap

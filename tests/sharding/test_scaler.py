import pytest
import torch

from support.ranks import on_ranks


class Tempered(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.temperature = torch.nn.Parameter(torch.tensor(1.0))
        self.layers = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 1))

    def forward(self, inputs):
        return self.layers(inputs) * self.temperature


@on_ranks("cpu", full=["gaudi3-eager"])
@pytest.mark.parametrize("unscales_itself", [False, True])
def test_an_overflow_in_one_shard_skips_the_step_on_all_ranks(device, group, unscales_itself):
    model = device.shard(Tempered())
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    scaler, history = torch.amp.GradScaler(device.device_type, init_scale=4.0), []
    for step in range(3):
        before = model.module.temperature.item()
        scaler.scale(model(device.to(torch.ones(1, 2))).sum()).backward()
        if (step, group.rank) == (1, 1):
            model.module.layers[0].weight.grad.to_local().fill_(float("inf"))
        if unscales_itself:
            scaler.unscale_(optimizer)
        device.step(optimizer, scaler=scaler, zero_grad=True)
        history.append((scaler.get_scale(), model.module.temperature.item() != before))
    assert history == [(4, True), (2, False), (2, True)]

import torch

from accelerators import is_sharded, shard_like
from support.ranks import on_ranks
from support.sharding import whole_state


@on_ranks("cpu", "trn1-xla", full=["gaudi3-eager"])
def test_whole_tensors_are_cut_as_their_parameters_are(device, group):
    module = torch.nn.Linear(2, 3)
    assert not is_sharded(module)
    assert not is_sharded(module.weight)
    model = device.shard(module)
    assert all(map(is_sharded, (model, module, module.weight)))

    whole = {"weight": torch.arange(6.0).view(3, 2), "bias": torch.arange(3.0)}
    with torch.no_grad():
        for name, parameter in module.named_parameters():
            parameter.copy_(shard_like(whole[name], parameter))
    torch.testing.assert_close(whole_state(device, group, model), whole)

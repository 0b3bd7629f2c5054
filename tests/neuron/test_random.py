"""Dropout masks that are large enough to come from all lanes of the chip's generator."""

import torch
from torch.nn.functional import dropout

from support.ranks import on_ranks

SIZE = 100_000


def mask(device):
    return dropout(device.to(torch.ones(SIZE))).cpu()


@on_ranks("trn2-native")
def test_the_vendors_state_restores_small_masks_but_not_large_ones(device):
    from torch_neuronx.python_ops.nki_kernels import rng_state

    mask(device)
    for size, restored in ((SIZE, False), (64, True)):
        ones, words = device.to(torch.ones(size)), rng_state.get_rng_state().view(torch.int32).unsqueeze(0)
        first = dropout(ones).cpu()
        rng_state.set_rng_state(words)
        assert torch.equal(dropout(ones).cpu(), first) == restored


@on_ranks("trn2-native")
def test_a_saved_state_repeats_a_large_mask(device):
    earlier = mask(device)
    state, first, second = device.get_rng_state(), mask(device), mask(device)
    device.set_rng_state(state)
    assert torch.equal(mask(device), first) and torch.equal(mask(device), second)
    assert not torch.equal(first, earlier) and not torch.equal(first, second)


@on_ranks("trn2-native")
def test_recompute_gives_the_gradient_of_the_masks_that_the_forward_pass_drew(device):
    mask(device)
    ones = device.to(torch.ones(SIZE)).requires_grad_()
    dropped = device.recompute(dropout, device.recompute(dropout, ones))
    dropped.sum().backward()
    assert torch.equal(ones.grad.cpu(), dropped.detach().cpu())
    assert 0.2 < (dropped != 0).float().mean().item() < 0.3  # Two different masks.


@on_ranks("trn2-native")
def test_recompute_takes_keywords_that_torchs_checkpoint_would_keep(device):
    ones = device.to(torch.ones(4)).requires_grad_()
    device.recompute(lambda scale, *, debug: (scale * debug).square(), 3, debug=ones).sum().backward()
    assert ones.grad.tolist() == [18] * 4

"""The operators of a mixture of experts, against the CPU's."""

import pytest
import torch

from support.ranks import PRESETS, XLA_PRESETS, on_ranks


@on_ranks("gaudi2-lazy", "trn1-xla", full=PRESETS)
def test_histc_counts_integers(device):
    values = torch.tensor([[-1, 0, 0, 1, 2], [3, 3, 3, 4, 7]], dtype=torch.int32)
    ranges = [(4, 0, 3), (4, 0, 4), (3, -0.5, 7), (4, 0, 0)]
    found = [torch.histc(device.to(values), *each) for each in ranges]
    device.mark_step()
    for counts, each in zip(found, ranges, strict=True):
        assert counts.device == device.torch_device
        torch.testing.assert_close(counts.cpu(), torch.histc(values.float(), *each).int())


@on_ranks("trn1-xla", full=XLA_PRESETS)
@pytest.mark.parametrize("shapes", [((8, 4), (3, 4, 4)), ((3, 4, 4), (4, 8)), ((4, 8), (8, 4)), ((3, 4, 4), (3, 4, 4))])
def test_grouped_mm_reads_nothing_on_the_host(device, shapes):
    from torch_xla.debug import metrics

    torch.manual_seed(0)
    operands = [torch.randn(shape) for shape in shapes]
    offsets = torch.tensor([4, 4, 8], dtype=torch.int32) if 2 in map(len, shapes) else None
    moved = device.to([*operands, offsets])
    metrics.clear_all()
    found = torch._grouped_mm(*moved)
    assert metrics.metric_data("ExecuteTime") is None
    torch.testing.assert_close(found.cpu(), torch._grouped_mm(*operands, offsets))


@on_ranks("trn1-xla", full=XLA_PRESETS)
def test_an_index_may_come_straight_from_a_sort(device):
    def compute(keys, rows):
        order, best = keys.sort().indices, keys.topk(1).indices
        result = torch.zeros_like(rows).index_copy_(0, order, rows.requires_grad_())
        result = result.index_add(0, order, rows, alpha=2).index_fill(0, best, 7)
        return [result, *torch.autograd.grad(result.square().sum(), rows)]

    inputs = torch.tensor([2.0, 0.0, 1.0]), torch.arange(6.0).reshape(3, 2)
    found = compute(*device.to(inputs))
    device.mark_step()
    torch.testing.assert_close([each.cpu() for each in found], compute(*inputs))

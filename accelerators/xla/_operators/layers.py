"""The operators behind layers of `torch.nn`."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from accelerators.xla._operators.generic import Stock


def pixel_shuffle(stock: Stock, images: Tensor, factor: int) -> Tensor:
    *batch, channels, height, width = images.shape
    blocks = images.reshape(*batch, channels // factor**2, factor, factor, height, width)
    return blocks.movedim((-4, -3), (-3, -1)).reshape(*batch, channels // factor**2, height * factor, width * factor)


def pixel_unshuffle(stock: Stock, images: Tensor, factor: int) -> Tensor:
    *batch, channels, height, width = images.shape
    blocks = images.reshape(*batch, channels, height // factor, factor, width // factor, factor)
    return blocks.movedim((-3, -1), (-4, -3)).reshape(*batch, channels * factor**2, height // factor, width // factor)


def upsample_nearest(stock: Stock, images: Tensor, size: list[int], *scales: float | None) -> Any:
    if _resizes_correctly(images, size, scales):
        return stock(images, size, *scales)
    for dim, length, scale in zip((2, 3), size, (*scales, None, None), strict=False):
        rows = torch.arange(images.size(dim), dtype=torch.float32, device="cpu").view(1, 1, -1)
        sources = torch.ops.aten.upsample_nearest1d(rows, [length], scale).view(-1)
        images = images.index_select(dim, sources.long().to(images.device))
    return images


def upsample_bilinear(stock: Stock, images: Tensor, size: list[int], align_corners: bool, *scales: Any) -> Any:
    if _resizes_correctly(images, size, scales) or not images.is_floating_point():
        return stock(images, size, align_corners, *scales)
    for dim, length, scale in zip((2, 3), size, (*scales, None, None), strict=False):
        # Resizing the rows' own numbers gives the fractional row that each new row is taken from.
        rows = torch.arange(images.size(dim), dtype=torch.float64, device="cpu").view(1, 1, -1)
        sources = torch.ops.aten.upsample_linear1d(rows, [length], align_corners, scale).view(-1)
        neighbours = (sources.floor(), sources.ceil().clamp(max=images.size(dim) - 1))
        before, after = (images.index_select(dim, each.long().to(images.device)) for each in neighbours)
        share = sources.frac().view(-1, *[1] * (3 - dim)).to(images.dtype).to(images.device)
        images = before * (1 - share) + after * share
    return images


def _resizes_correctly(images: Tensor, size: list[int], scales: tuple[float | None, ...]) -> bool:
    """torch_xla takes the scale from the rounded size, and computes positions in the image's own dtype."""
    lengths = zip(images.shape[2:], size, scales, strict=False)
    is_exact = all(scale is None or old * scale == new for old, new, scale in lengths)
    return is_exact and images.dtype not in (torch.bfloat16, torch.float16)


def elu_backward(
    stock: Stock, gradient: Tensor, alpha: Any, scale: Any, input_scale: Any, is_result: bool, values: Tensor
) -> Any:
    """torch_xla takes the input for the result."""
    result = values if is_result else torch.ops.aten.elu(values, alpha, scale, input_scale)
    return gradient * torch.where(values > 0, scale, input_scale * (result + alpha * scale))


def batch_norm(stock: Stock, values: Tensor, *args: Any) -> Any:
    """torch_xla updates the running variance with the biased variance. Layer and group norms come here too."""
    running_mean, running_var, training, momentum, eps = args[2:]
    if training and values.dtype is torch.float32 and values.numel():
        # XLA takes the variance as a difference of squares, which cancels where the mean is large.
        shift = values.mean([0, *range(2, values.dim())], keepdim=True)
        output, mean, inverse_deviation = stock(values - shift, *args)
        results = output, mean + shift.view(-1), inverse_deviation
        if running_mean is not None:
            running_mean.copy_(running_mean + momentum * shift.view(-1))
    else:
        results = stock(values, *args)
    if training and running_var is not None and (count := values.numel() // values.size(1)) > 1:
        variance = results[2].to(running_var.dtype) ** -2 - eps
        running_var.copy_(running_var + variance * (momentum / (count - 1)))
    return results


def batch_norm_backward(stock: Stock, gradient: Tensor, values: Tensor, weight: Tensor | None, *args: Any) -> Any:
    """torch_xla has no gradient for a batch norm in evaluation mode, as frozen ones are."""
    mean, variance, _, _, training, eps, wanted = args
    if training:
        return stock(gradient, values, weight, *args)
    others, shape = [0, *range(2, values.dim())], (-1, *[1] * (values.dim() - 2))
    scaled = gradient * (variance + eps).rsqrt().view(shape)
    results = (
        (scaled if weight is None else scaled * weight.view(shape)).to(values.dtype),
        (scaled * (values - mean.view(shape))).sum(others),
        gradient.sum(others, dtype=mean.dtype),
    )
    return tuple(result if is_wanted else None for result, is_wanted in zip(results, wanted, strict=True))


def nll_loss(stock: Stock, scores: Tensor, target: Tensor, *args: Any) -> Any:
    """torch_xla aborts the process for a sample without a batch dimension."""
    if scores.dim() != 1:
        return stock(scores, target, *args)
    loss, total_weight = stock(scores.view(1, -1), target.view(1), *args)
    return loss.view(()), total_weight


def summing_in_float32(stock: Stock, values: Tensor, *args: Any, **options: Any) -> Any:
    """As torch does, since a sum in bfloat16 stops growing at 256 times its terms."""
    if values.dtype in (torch.bfloat16, torch.float16) and options.get("dtype") in (None, values.dtype):
        return stock(values.float(), *args).to(values.dtype)
    return stock(values, *args, **options)


def pack_padded_sequence(rows: Tensor, lengths: Tensor, batch_first: bool) -> tuple[Tensor, Tensor]:
    """Functionalization would wrap the batch sizes, which the recurrent layers then cannot read."""
    positions = torch.arange(rows.size(0) * rows.size(1), device="cpu").view(rows.shape[:2])
    order, batch_sizes = torch.ops.aten._pack_padded_sequence(positions, lengths, batch_first)
    return rows.flatten(0, 1).index_select(0, order.to(rows.device)), batch_sizes


def max_pool(operator: Any, stock: Any, keys: Any, values: Tensor, *options: Any) -> Any:
    """torch_xla's kernel saves finding the indices, but its gradient cannot be differentiated, as a penalty needs."""
    if not (torch.is_grad_enabled() and values.requires_grad):
        return stock(keys, values, *options)
    pools = lambda each: stock(keys, each, *options), lambda each: operator.decompose(each, *options)
    return _MaxPool.apply(values, *pools)  # type: ignore[no-untyped-call]


class _MaxPool(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, pool: Any, pool_with_indices: Any) -> Any:
        ctx.save_for_backward(values)
        ctx.pools = pool, pool_with_indices
        return pool(values)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        (values,), again = ctx.saved_tensors, torch.is_grad_enabled()
        with torch.enable_grad():
            values = values.detach().requires_grad_()
            pooled = ctx.pools[again](values)  # Nothing uses these values, so the compiler drops them.
            return torch.autograd.grad(pooled, values, gradient, create_graph=again)[0], None, None

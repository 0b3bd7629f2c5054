"""torch's own table of operators, with gradients and in place. SWEEP_DTYPE replaces float32. It needs expecttest."""

import functools
import inspect
import os
from contextlib import suppress

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from accelerators import AcceleratorError
from support.sweeps import NotRunError

MOST_SAMPLES = int(os.environ.get("SWEEP_SAMPLES", 12))
DTYPE = getattr(torch, os.environ.get("SWEEP_DTYPE", "float32"))
OPERATORS = {info.full_name: info for info in op_db if DTYPE in info.supported_dtypes("cpu")}
# These take sparse tensors, or run on CUDA alone.
LEFT_OUT = ("sparse.", "to_sparse", "jiterator")
# Only the shapes of these can be compared: their values are random or not initialised.
ANY_VALUES = ("empty", "new_empty", "resize_", "resize_as_")
# The signs of the vectors that these return are arbitrary.
ANY_SIGNS = ("svd", "linalg.svd", "linalg.eigh", "linalg.eig", "qr", "linalg.qr")


def names():
    return [name for name in OPERATORS if not name.startswith(LEFT_OUT)]


def check(device, name):
    for writing in (False, True):
        compare(device, name, writing)


def compare(device, name, writing):
    """All samples share one graph, since compiling takes most of the time on XLA."""
    info, pairs, refusal, failures = OPERATORS[name], [], None, []
    for sample in samples(info):
        try:
            expected, is_random = on_cpu(info, sample)
        except Exception:
            continue
        try:
            if not writing:
                found = evaluate(info, sample, device.torch_device, gradients=not is_random)
            else:
                found, expected = (writes(info, sample, where) for where in (device.torch_device, "cpu"))
        except AcceleratorError as error:
            refusal = error
            continue
        except Exception as error:
            failures.append(f"{describe(sample)}: {error!s:.90}")
            continue
        pairs.append((sample, found, expected, is_random or name.startswith(ANY_VALUES)))
    device.mark_step()
    faults = [f"{describe(pair[0])}: {fault}" for pair in pairs for fault in differences(*pair[1:])]
    assert not faults, f"{len(faults)} such as {faults[0]}; {faults[-1]}"
    if failures:
        raise RuntimeError(f"{len(failures)} of them, such as {failures[0]}; {failures[-1]}")
    if refusal:
        raise refusal
    if not pairs:
        raise NotRunError("no sample runs on the CPU")


def samples(info):
    """An even spread over the samples that differ in more than their sizes and values."""
    torch.manual_seed(0)
    found = info.sample_inputs("cpu", DTYPE, requires_grad=info.supports_autograd and DTYPE.is_floating_point)
    distinct = list(
        {describe(each, lambda tensor: (tensor.dim(), not tensor.numel())): each for each in found}.values()
    )
    count = min(len(distinct), MOST_SAMPLES)
    return [distinct[index * len(distinct) // count] for index in range(count)]


def describe(sample, summary=lambda tensor: list(tensor.shape)):
    arguments = (sample.input, *sample.args, sample.kwargs)
    return repr(tree_map(lambda each: summary(each) if torch.is_tensor(each) else each, arguments))


def on_cpu(info, sample):
    """The results, and whether the operator drew random numbers."""
    with Draws() as draws:
        results = evaluate(info, sample, torch.device("cpu"), gradients=False)
    return results if draws.seen else evaluate(info, sample, torch.device("cpu"), gradients=True), draws.seen


class Draws(torch.utils._python_dispatch.TorchDispatchMode):
    seen = False

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        before = torch.get_rng_state() if torch.Tag.nondeterministic_seeded in operator.tags else None
        result = operator(*args, **kwargs or {})
        self.seen |= before is not None and not torch.equal(before, torch.get_rng_state())
        return result


def evaluate(info, sample, where, gradients):
    """The operator's outputs, and then the gradients of a weighted sum of them."""

    @functools.cache
    def copy(tensor):
        return tensor.detach().clone().to(where).requires_grad_(tensor.requires_grad)

    def move(value):
        if isinstance(value, torch.Size):
            return value
        return copy(value) if torch.is_tensor(value) else where if isinstance(value, str) and value == "cpu" else value

    arguments = ((sample.input, *sample.args), sample.kwargs)
    args, kwargs = tree_map(move, arguments, is_leaf=lambda value: isinstance(value, torch.Size))
    if info.name == "tensor_split":
        args = (args[0], *sample.args)  # torch wants these indices on the CPU.
    # The table holds the methods as they were before the device started.
    operator = getattr(torch.Tensor, info.name) if inspect.ismethoddescriptor(info.op) else info.op
    outputs = tree_leaves(operator(*args, **kwargs))
    if info.name in ANY_SIGNS:
        outputs = [each.abs() for each in outputs]
    tensors = [each for each in tree_leaves((args, kwargs)) if torch.is_tensor(each)]
    inputs = [each for each in tensors if each.requires_grad]
    if "norm" in info.name:
        outputs += [each for each in tensors if not each.requires_grad]  # Running statistics.
    ends = [each for each in outputs if torch.is_tensor(each) and each.requires_grad]
    if gradients and inputs and ends:
        weights = [
            torch.linspace(0.5, 1.5, each.numel()).view(each.shape).to(each.dtype).to(each.device) for each in ends
        ]
        outputs += torch.autograd.grad(ends, inputs, weights, allow_unused=True)
    return outputs


def writes(info, sample, where):
    """The first argument after the operator's in-place form, and after a write to a result that is a view of it."""

    def operands():
        moved = tree_map_only(torch.Tensor, lambda each: each.detach().clone().to(where), (sample.args, sample.kwargs))
        return sample.input.detach().clone(memory_format=torch.contiguous_format).to(where), *moved

    results = []
    for kind in kinds_of_writes(info, sample):
        first, args, kwargs = operands()
        if kind == "in place":
            info.inplace_variant(first, *args, **kwargs)
        else:
            tree_leaves(info.op(first, *(sample.args if info.name == "tensor_split" else args), **kwargs))[-1].add_(1)
        results.append(first)
    return results


def kinds_of_writes(info, sample):
    """Those that the CPU takes, where their result is defined."""
    if not torch.is_tensor(sample.input) or sample.broadcasts_input or info.name.startswith(("resize", "to")):
        return
    first = sample.input.detach().clone(memory_format=torch.contiguous_format)
    args, kwargs = tree_map_only(torch.Tensor, lambda each: each.detach().clone(), (sample.args, sample.kwargs))
    with suppress(Exception):
        result = tree_leaves(info.op(first, *args, **kwargs))[-1]
        if result._base is first:
            first.zero_()
            if result.add_(1).abs().sum() == first.abs().sum() != 0:  # No element appears twice.
                yield "view"
    with suppress(Exception):
        info.inplace_variant(first, *args, **kwargs)
        yield "in place"


def differences(found, expected, any_values):
    if len(found) != len(expected):
        yield f"{len(found)} results, not {len(expected)}"
        return
    for index, (ours, theirs) in enumerate(zip(found, expected, strict=True)):
        if not (torch.is_tensor(ours) and torch.is_tensor(theirs)):
            if torch.is_tensor(ours) or torch.is_tensor(theirs) or ours != theirs:
                yield f"result {index} is {ours!s:.20}, not {theirs!s:.20}"
            continue
        ours, theirs = ours.detach().cpu(), theirs.detach()
        if (ours.shape, ours.dtype) != (theirs.shape, theirs.dtype):
            yield f"result {index} is {ours.dtype}{list(ours.shape)}, not {theirs.dtype}{list(theirs.shape)}"
        elif theirs.numel() and not any_values:
            ours, theirs = (each.to(torch.complex128) for each in (ours, theirs))
            scale = float(theirs.abs().nan_to_num(0, 0).max())
            if not torch.allclose(ours, theirs, rtol=1e-3, atol=1e-4 * max(scale, 1), equal_nan=True):
                yield f"result {index} is off by {(ours - theirs).abs().max():.3g} of {scale:.3g}"

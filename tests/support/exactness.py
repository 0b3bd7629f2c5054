"""Every collective against exact arithmetic in Python, on seeded random data."""

import math
import struct
from fractions import Fraction

import torch

INTEGERS = [torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64]
FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
SHAPES = [(), (1,), (5,), (0,), (2, 3), (0, 4), (3, 0), (2, 1, 2)]


class Case:
    """Every rank's values for one tensor. All ranks draw the same."""

    def __init__(self, rng, group, dtype, *, on_device, adding=False, uneven=False):
        self.dtype, self.on_device, self.strided = dtype, on_device, rng.random() < 0.5
        policy, name = group.device.dtypes, str(dtype).removeprefix("torch.")
        if on_device:
            name = policy.replaced.get(name, name)
            self.dtype, name = getattr(torch, name), policy.narrowed.get(name, name)
        self.stored = getattr(torch, name)
        shape = rng.choice(SHAPES)
        self.shapes = [(rng.randrange(3), *shape[1:]) if uneven else shape for _ in range(group.world_size)]
        share = group.world_size if adding and self.stored != self.dtype else 1
        self.values = [[self.draw(rng, adding, share) for _ in range(math.prod(each))] for each in self.shapes]

    def draw(self, rng, adding, share):
        if self.stored == torch.bool:
            return rng.random() < 0.5
        if not self.stored.is_floating_point:
            low, high = -(-torch.iinfo(self.stored).min // share), torch.iinfo(self.stored).max // share
            return min(high, max(low, rng.choice([low, high, -1, 0, 2**24 + 1, *[rng.randint(low, high)] * 3])))
        limits = torch.finfo(self.stored)
        if rng.random() < 0.2:
            return rng.choice([math.nan, math.inf, -math.inf, -0.0])
        if adding:  # These add up exactly in float32, in any order.
            return rng.randint(-127, 127) / 2 ** rng.randrange(8)
        ordinary = torch.tensor(rng.uniform(-9, 9), dtype=torch.float64, device="cpu").to(self.stored).item()
        return rng.choice([limits.max, limits.min, limits.tiny, 1 + limits.eps, ordinary])

    def tensor(self, group):
        tensor = torch.tensor(self.values[group.rank], dtype=self.dtype, device="cpu").reshape(self.shapes[group.rank])
        wide = torch.stack([tensor, tensor], -1) if self.strided else tensor
        wide = group.device.to(wide) if self.on_device else wide
        return wide[..., 1] if self.strided else wide

    def reduced(self, op):
        """The dtype and values of the right answer."""
        columns, size = list(zip(*self.values, strict=True)), len(self.values)
        if op in ("min", "max"):
            pick = min if op == "min" else max
            return self.dtype, [math.nan if any(x != x for x in each) else pick(each) for each in columns]
        if self.dtype.is_floating_point:
            exact = [sum(each) / (size if op == "mean" else 1) for each in columns]
            return self.dtype, torch.tensor(exact, dtype=torch.float64, device="cpu").to(self.stored).tolist()
        if op == "mean":
            return torch.float32, [float(Fraction(sum(each), size)) for each in columns]
        if self.dtype == torch.bool:
            return torch.int64, [sum(each) for each in columns]
        low, span = torch.iinfo(self.dtype).min, 2 ** torch.iinfo(self.dtype).bits
        return self.dtype, [(sum(each) - low) % span + low for each in columns]


def same_bits(found, expected):
    return struct.pack("d", found) == struct.pack("d", expected) if isinstance(found, float) else found == expected


def same_value(found, expected):
    return found == expected or (found != found and expected != expected)


def compare(what, group, case, result, dtype, shape, expected, same):
    if case.on_device and dtype == torch.int64:
        dtype = getattr(torch, group.device.dtypes.replaced.get("int64", "int64"))
    home = group.device.torch_device if case.on_device else torch.device("cpu")
    found = result.cpu().flatten().tolist()
    story = f"{what} of {case.dtype} {case.values} on {home} gave {result.dtype} {found}, not {dtype} {expected}"
    assert (result.dtype, tuple(result.shape), result.device) == (dtype, tuple(shape), home), story
    assert all(map(same, found, expected)), story


def run_round(group, rng):
    def cases(**options):
        kinds = [(dtype, on_device) for dtype in INTEGERS + FLOATS for on_device in (True, True, False)]
        made = [Case(rng, group, dtype, on_device=on_device, **options) for dtype, on_device in kinds]
        return made, [case.tensor(group) for case in made]

    def outcomes(made, results):
        group.device.mark_step()
        return zip(made, results, strict=True)

    for op in ("sum", "mean", "min", "max"):
        made, inputs = cases(adding=op in ("sum", "mean"))
        for case, result in outcomes(made, group.all_reduce(inputs, op)):
            dtype, expected = case.reduced(op)
            ulp = torch.finfo(case.stored if case.dtype.is_floating_point else dtype).eps if op == "mean" else 0

            def close(found, expected, ulp=ulp):
                return same_value(found, expected) or (ulp and math.isclose(found, expected, rel_tol=2 * ulp))

            compare(op, group, case, result, dtype, case.shapes[0], expected, close)
        for case, tensor in zip(made, inputs, strict=True):
            compare("the input", group, case, tensor, case.dtype, case.shapes[0], case.values[group.rank], same_bits)

    src = rng.randrange(group.world_size)
    made, inputs = cases()
    for case, result in outcomes(made, group.broadcast(inputs, src)):
        compare("broadcast", group, case, result, case.dtype, case.shapes[0], case.values[src], same_bits)

    for uneven in (False, True):
        made, inputs = cases(uneven=uneven)
        for case, result in outcomes(made, group.all_gather(inputs, uneven=uneven)):
            shape = (sum(each[0] if each else 1 for each in case.shapes), *case.shapes[0][1:])
            everything = [value for values in case.values for value in values]
            compare("all_gather", group, case, result, case.dtype, shape, everything, same_bits)

    ints = [rng.choice([0, -1, 2**53 + 1, -(2**63), rng.getrandbits(200)]) for _ in range(group.world_size)]
    floats = [rng.getrandbits(50) / 2**20 for _ in range(group.world_size)]
    for op, exact in {"sum": sum, "min": min, "max": max, "mean": lambda all_: sum(all_) / len(all_)}.items():
        found = group.all_reduce((ints[group.rank], floats[group.rank]), op)
        assert repr(found) == repr((exact(ints), exact(floats))), (op, ints, floats, found)
    assert group.broadcast([ints[group.rank], floats[group.rank]], src) == [ints[src], floats[src]]
    assert group.all_gather(floats[group.rank]).tolist() == floats

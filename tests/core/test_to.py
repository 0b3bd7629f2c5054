"""`to()`, towards torch's meta device: a moved tensor shows, and no process is activated."""

import dataclasses
import types
import warnings
from collections import OrderedDict, UserDict, defaultdict, deque, namedtuple

import pytest
import torch

from accelerators import ArgumentError, DTypeError, DTypePolicy
from accelerators._transfer import Mover
from support.processes import run_python

NARROW = DTypePolicy(narrowed={"int64": "int32"}, replaced={"float64": "float32"})
Pair = namedtuple("Pair", "first second")


def to(data, policy=NARROW):
    return Mover("tiny", torch.device("meta"), policy).move(data, False)


@dataclasses.dataclass(frozen=True)
class Frozen:
    first: torch.Tensor
    second: torch.Tensor = dataclasses.field(init=False)

    def __post_init__(self):
        object.__setattr__(self, "second", self.first + self.first.item())


@dataclasses.dataclass(slots=True)
class Slotted:
    first: torch.Tensor


class TaggedDict(dict):
    def __init__(self, tag, **items):
        super().__init__(items)
        self.tag, self.second = tag, torch.ones(1)


class TaggedList(list):
    def __init__(self, tag, items):
        super().__init__(items)
        self.tag, self.second = tag, torch.ones(1)


class AttributeDict(dict):
    __getattr__ = dict.__getitem__


ONE = torch.ones(1)
CONTAINERS = [
    (Pair(ONE, [ONE]), lambda pair: [pair.first, pair.second[0]]),
    (Frozen(ONE), lambda record: [record.first, record.second]),
    (Slotted(ONE), lambda record: [record.first]),
    (defaultdict(list, first=ONE), lambda data: [data["first"], *data["absent"]]),
    (OrderedDict(first=ONE), lambda data: [data["first"]]),
    (UserDict(first=ONE), lambda data: [data["first"]]),
    (types.MappingProxyType({"first": ONE}), lambda data: [data["first"]]),
    (types.SimpleNamespace(first=ONE), lambda data: [data.first]),
    (TaggedDict("tag", first=ONE), lambda data: [data["first"], data.second]),
    (TaggedList("tag", [ONE]), lambda data: [data[0], data.second]),
    (AttributeDict(first=ONE), lambda data: [data.first]),
    (deque([ONE], maxlen=1), lambda data: [data[data.maxlen - 1]]),
    (torch.ones(2, 2).max(0), lambda data: [data.values, data.indices]),
]


@pytest.mark.parametrize(("container", "tensors"), CONTAINERS, ids=[type(each).__name__ for each, _ in CONTAINERS])
def test_a_container_keeps_its_type_and_the_input_is_untouched(container, tensors):
    moved = to(container)
    assert type(moved) is type(container)
    assert all(tensor.is_meta for tensor in tensors(moved)) and all(tensor.is_cpu for tensor in tensors(container))
    assert not isinstance(container, (TaggedDict, TaggedList)) or moved.tag == "tag"


@pytest.mark.frameworks
def test_a_tokenizer_s_batch():
    script = """
        import torch
        from transformers import BatchEncoding
        from accelerators import get_device

        batch = BatchEncoding({"input_ids": torch.tensor([[1, 2]])}, n_sequences=1)
        moved = get_device().to(batch)
        assert type(moved) is BatchEncoding and moved.n_sequences == 1
        assert (moved.input_ids.device.type, batch.input_ids.device.type) == ("hpu", "cpu")
    """
    run_python(script, env={"ACCELERATORS_SIMULATE": "gaudi3-eager"}).check()


def test_other_things_pass_through():
    things = ["text", b"bytes", 2**70, None, range(3), Frozen, torch.Size([2])]
    assert to(things) == things


@pytest.mark.parametrize("value", [2**31, -(2**31) - 1, 2**40 + 6])
def test_an_integer_that_does_not_fit_is_named(value):
    with pytest.raises(DTypeError, match=rf'batch\["pair"\]\[1\] holds {value}, but tiny stores int64 as int32.*CPU'):
        to({"pair": Pair(ONE, torch.tensor([0, value]))})


def test_only_declared_dtypes_change():
    policy = DTypePolicy(replaced={"int64": "int32"})
    batch = [torch.tensor([2**31 - 1, -(2**31)]), torch.tensor([0.5]), torch.tensor([True]), torch.zeros(0).long()]
    assert [each.dtype for each in to(batch, policy)] == [torch.int32, torch.float32, torch.bool, torch.int32]
    assert to(batch[0]).dtype == torch.int64


def test_float64_warns_once_and_never_becomes_infinite():
    with pytest.warns(UserWarning, match="loses precision") as caught:
        moved = to([torch.tensor([float("inf"), float("nan")]).double(), ONE.double()])
    assert len(caught) == 1 and moved[0].dtype == torch.float32
    with pytest.raises(DTypeError, match=r"holds 1e\+300"):
        to(torch.tensor([1e300], dtype=torch.float64))


def test_a_module_keeps_its_ties_and_a_refused_one_is_untouched():
    model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 2)).double()
    model[1].weight = model[0].weight
    model.register_buffer("count", torch.tensor(2**31))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        with pytest.raises(DTypeError, match=r"module\.count holds 2147483648"):
            to(model)
        assert (model[0].weight.dtype, model[0].weight.device.type) == (torch.float64, "cpu")
        model.count.zero_()
        assert to(model) is model
    assert model[0].weight is model[1].weight and model[0].weight.is_meta and model[0].weight.dtype == torch.float32


@pytest.mark.parametrize(
    "container", [{}, [], UserDict(), types.SimpleNamespace()], ids=lambda each: type(each).__name__
)
def test_a_container_that_holds_itself_is_refused(container):
    for key in "ab":
        if isinstance(container, list):
            container.append(container)
        else:
            (vars(container) if isinstance(container, types.SimpleNamespace) else container)[key] = container
    with pytest.raises(ArgumentError, match="holds itself"):
        to(container)

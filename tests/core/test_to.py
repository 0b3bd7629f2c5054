"""`to()`, towards torch's meta device: a moved tensor shows, and no process is activated."""

import dataclasses
import types
import warnings
from collections import ChainMap, OrderedDict, UserDict, defaultdict, deque, namedtuple
from collections.abc import MutableMapping

import pytest
import torch
from torch.utils import _pytree as pytree
from torch.utils.data import DataLoader

from accelerators import ArgumentError, DTypeError, DTypePolicy
from accelerators._ops.transfer import Transfer
from support.processes import run_python

NARROW = DTypePolicy(narrowed={"int64": "int32"}, replaced={"float64": "float32"})
Pair = namedtuple("Pair", "first second")


def to(data, policy=NARROW):
    return Transfer("tiny", torch.device("meta"), policy).move(data, False)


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


class SlottedMapping(MutableMapping):
    __slots__ = ("__store",)

    def __init__(self, items):
        self.__store = self.make_store(dict(items))

    def make_store(self, items):
        return items

    def __getitem__(self, key):
        return self.__store[key]

    def __setitem__(self, key, value):
        self.__store[key] = value

    def __delitem__(self, key):
        del self.__store[key]

    def __iter__(self):
        return iter(self.__store.keys())

    def __len__(self):
        return len(self.__store.keys())


class LayeredMapping(SlottedMapping):
    def make_store(self, items):
        return ChainMap({}, UserDict(items))


class OpaqueMapping(SlottedMapping):
    """Its items are in an object that no copy can be expected to look into."""

    def make_store(self, items):
        methods = {name: getattr(items, name) for name in ("__getitem__", "__setitem__", "keys")}
        return type("Store", (), methods)()


class Registered:
    def __init__(self, first):
        self.first = first


pytree.register_pytree_node(Registered, lambda node: ([node.first], None), lambda children, _: Registered(*children))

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
    (ChainMap({"first": ONE}, {"second": ONE}), lambda data: [data["first"], data.parents["second"]]),
    (SlottedMapping({"first": ONE}), lambda data: [data["first"]]),
    (LayeredMapping({"first": ONE}), lambda data: [data["first"]]),
    (OpaqueMapping({"first": ONE, "second": ONE}), lambda data: [data["first"], data["second"]]),
    (Registered({"inner": ONE}), lambda node: [node.first["inner"]]),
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


@pytest.mark.parametrize("slots", [True, False])
def test_an_attrs_class(slots):
    attrs = pytest.importorskip("attrs")
    record = attrs.make_class("Record", ["first", "_second"], frozen=True, slots=slots)(ONE, [ONE])
    moved = to(record)
    assert type(moved) is type(record) and moved.first.is_meta and moved._second[0].is_meta
    assert record.first.is_cpu and record._second[0].is_cpu


def test_a_pydantic_model():
    pydantic = pytest.importorskip("pydantic")

    class Record(pydantic.BaseModel, arbitrary_types_allowed=True, extra="allow", frozen=True):
        first: torch.Tensor
        unset: int = 3
        _private: torch.Tensor = pydantic.PrivateAttr(default_factory=lambda: ONE)

    record = Record(first=ONE, extra=ONE)
    moved = to(record)
    assert all(tensor.is_meta for tensor in (moved.first, moved.extra, moved._private))
    assert all(tensor.is_cpu for tensor in (record.first, record.extra, record._private))
    assert moved.model_dump(exclude_unset=True).keys() == {"first", "extra"}


class Batch:
    """Its `to` copies the ids in the given way, and leaves the hashes on the host."""

    def __init__(self, ids, copy=torch.Tensor.to):
        self.parts, self.copy, self.hashes = {"ids": [ids]}, copy, torch.tensor([2**60])

    def to(self, device):
        return Batch(self.copy(self.parts["ids"][0], device))


class BatchMovedInPlace(Batch):
    def to(self, device):
        self.parts["ids"][0] = self.copy(self.parts["ids"][0], device)


@pytest.mark.parametrize("kind", [Batch, BatchMovedInPlace])
@pytest.mark.parametrize(
    "copy",
    [
        lambda ids, device: ids.to(device),
        lambda ids, device: ids.double().to(device=str(device), dtype=torch.int64, non_blocking=True),
        lambda ids, device: ids.to(torch.empty(0, dtype=torch.int64, device=device)),
        lambda ids, device: torch.as_tensor(ids.tolist(), device=device),
    ],
)
def test_an_object_with_its_own_to(kind, copy):
    batch = kind(torch.tensor([6]), copy)
    moved = to(batch)
    assert type(moved) is kind and moved.parts["ids"][0].is_meta and moved.hashes.is_cpu
    assert batch.parts["ids"][0].is_cpu
    with pytest.raises(DTypeError, match=r'batch\["own"\] holds 1099511627782'):
        to({"own": kind(torch.tensor([2**40 + 6]), copy)})


def test_an_object_s_own_to_gets_the_replaced_dtype():
    assert to(Batch(torch.tensor([6])), DTypePolicy(replaced={"int64": "int32"})).parts["ids"][0].dtype == torch.int32


def test_an_attrs_class_keeps_the_use_of_its_own_to():
    attrs = pytest.importorskip("attrs")

    @attrs.define
    class Record:
        moved: torch.Tensor
        kept: torch.Tensor

        def to(self, device):
            return Record(self.moved.to(device), self.kept)

    record = to(Record(ONE, ONE))
    assert record.moved.is_meta and record.kept.is_cpu


def test_a_packed_sequence_keeps_only_its_batch_sizes_on_the_host():
    packed = to(torch.nn.utils.rnn.pack_sequence([torch.ones(2), torch.ones(3)], enforce_sorted=False))
    assert [tensor.is_meta for tensor in packed] == [True, False, True, True]


def test_a_data_loader_is_warned_about():
    loader = DataLoader([ONE])
    with pytest.warns(UserWarning, match=r"batches stay on the CPU.*device\.loader"):
        assert to(loader) is loader


def test_a_refused_optimizer_is_untouched():
    weights = [torch.nn.Parameter(torch.ones(1)) for _ in range(2)]
    optimizer = torch.optim.SGD(weights)
    for weight, count in zip(weights, (1, 2**40), strict=True):
        optimizer.state[weight]["count"] = torch.tensor(count)
    with pytest.raises(DTypeError, match=r'optimizer\.state.*"count"'):
        to(optimizer)
    assert optimizer.state[weights[0]]["count"].is_cpu

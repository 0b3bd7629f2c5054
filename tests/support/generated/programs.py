"""Small training programs as plain values, and the Hypothesis strategy that draws them.

To add a feature, give it a name in one of these tuples, and its code in `modules.py` or `habits.py`.
"""

from dataclasses import dataclass

import torch
from hypothesis import strategies as st

PARTS = (
    *("linear", "in_place", "residual", "layer_norm", "batch_norm", "gain", "table", "counter", "timestep"),
    *("weight_norm", "spectral_norm", "symmetric", "penalty", "checkpointed", "tied", "shared", "embedding"),
)
OUTPUTS = ("tensor", "view", "tuple", "dict", "dataclass", "object")
PASSES = (
    *("plain", "accumulated", "two_losses", "two_forward_passes", "closure", "submodules", "head_outside"),
    *("gradient_penalty", "loader_accumulates"),
)
CLIPS = (None, "device", "torch", "by_hand")
AFTERWARDS = ("evaluate", "average", "average_data", "restart", "reload", "thaw")
ELEMENTWISE = ("SGD", "Adam", "AdamW", "Adadelta", "Adagrad", "Adamax", "ASGD", "NAdam", "RAdam", "RMSprop", "Rprop")
OTHER_OPTIMIZERS = tuple(name for name in ("Adafactor", "Muon", "LBFGS", "SparseAdam") if hasattr(torch.optim, name))
WRAPPERS = (
    "shard",
    "data_parallel",
    "shard_recompute",
    "shard_replicas",
    "shard_from_meta",
    "shard_tensor",
    "find_unused",
)
PRECISIONS = ("float32", "float64", "autocast", "bfloat16_module", "dtype")


@dataclass(frozen=True)
class Step:
    passes: str = "plain"
    clip: str | None = None
    afterwards: tuple[str, ...] = ()
    restarts_inside: bool = False
    """Whether it saves and restores between its backward passes, or else before its update."""


@dataclass(frozen=True)
class Program:
    wrapper: str = "shard"
    parts: tuple[str, ...] = ("linear",)
    width: int = 3
    frozen: tuple[int, ...] = ()
    """Positions among the input layer, the parts and the head. The head never is."""
    has_unused: bool = False
    output: str = "tensor"
    precision: str = "float32"
    optimizer: str = "SGD"
    steps: tuple[Step, ...] = (Step(),)
    steps_directly: bool = False
    """Whether it calls the optimizer's own `step`."""
    masks: str | None = None
    """Whether a hook masks the head's gradient, registered before or after the model is wrapped."""

    @property
    def is_sharded(self):
        return self.wrapper.startswith("shard")

    @property
    def is_low_precision(self):
        return self.precision not in ("float32", "float64")

    @property
    def restarts(self):
        return any(step.restarts_inside or "restart" in step.afterwards for step in self.steps)

    def may_be_refused(self):
        """Whether it does something that the manual says `shard` refuses."""
        return self.is_sharded and self.optimizer == "SparseAdam"


@st.composite
def programs(draw, *, xla, cpu):
    def one_of(names, *, without=()):
        return st.sampled_from([name for name in names if name not in without])

    wrapper = draw(one_of(WRAPPERS, without=["shard_tensor"] * xla))
    # The accelerators have no float64 or sparse tensors, and only `shard` keeps float32 master weights.
    lacking = set() if cpu else {"float64", "SparseAdam"}
    if not wrapper.startswith("shard"):
        lacking |= {"bfloat16_module", "dtype"}
    if wrapper == "shard_tensor":
        # A plan cannot cut a parametrized weight, and sync_batchnorm would count a shared batch once for each rank.
        lacking |= {"weight_norm", "spectral_norm", "symmetric", "batch_norm"}
    precision = draw(one_of(("float32", "float32", *PRECISIONS), without=lacking))
    if precision not in ("float32", "float64"):
        # These would magnify bfloat16's rounding beyond any useful tolerance.
        lacking |= {*ELEMENTWISE[1:], *OTHER_OPTIMIZERS, "batch_norm", "layer_norm", "gradient_penalty"}
    parts = draw(st.lists(one_of(PARTS, without=lacking), min_size=1, max_size=3 if xla else 4))
    width = draw(one_of([3] if xla else [3, 5] if wrapper == "shard_tensor" else [3, 1, 4, 5]))
    if "batch_norm" in parts:
        lacking.add("gradient_penalty")  # sync_batchnorm has no second derivative, like torch's.
    if "weight_norm" in parts and width == 1:
        lacking.add("Rprop")  # The direction's gradient is zero but for rounding, and Rprop follows its sign.
    afterwards = st.lists(one_of(AFTERWARDS), max_size=2, unique=True).map(tuple)
    step = st.builds(Step, one_of(PASSES, without=lacking), one_of(CLIPS), afterwards, one_of([False] * 9 + [True]))
    return Program(
        wrapper=wrapper,
        parts=tuple(parts),
        width=width,
        frozen=tuple(draw(st.lists(st.integers(0, len(parts)), max_size=2, unique=True))),
        has_unused=wrapper != "data_parallel" and draw(st.booleans()),
        output=draw(one_of(OUTPUTS)),
        precision=precision,
        optimizer=draw(one_of((*ELEMENTWISE, *OTHER_OPTIMIZERS), without=lacking)),
        steps=tuple(draw(st.lists(step, min_size=1, max_size=2 if xla else 3))),
        steps_directly=draw(st.booleans()),
        masks=draw(one_of([None, None, "before", "after"])),
    )

"""A tensor that waits for the garbage collector holds device memory, and changes a lazy device's next graph."""

import gc
import weakref
from collections import OrderedDict, UserDict, deque

import pytest
import torch

from accelerators._utils.tree import map_leaves


@pytest.mark.quick
@pytest.mark.parametrize("kind", [dict, OrderedDict, UserDict, lambda **items: deque(items.values())])
def test_walking_a_container_leaves_no_cycle_that_holds_its_tensors(kind):
    tensor = torch.ones(1)
    alive = weakref.ref(tensor)
    gc.disable()
    try:
        map_leaves(lambda leaf, _: leaf + 1, kind(pair=(tensor, [tensor])), "data", torch.Tensor)
        del tensor
        assert alive() is None
    finally:
        gc.enable()

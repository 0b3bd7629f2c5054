"""A sharded model trains as one CPU process does on the whole batch."""

import pytest

from support import sharding
from support.ranks import on_ranks

pytestmark = pytest.mark.frameworks

EAGER = ("trn2-native", "gaudi3-eager", "tpu-v6e-native")
ANY_SIZE = [name for name in sharding.SCENARIOS if name != "replicas"]


@on_ranks("cpu", "gaudi3-eager", full=EAGER, preload="transformers")
@pytest.mark.parametrize("name", ANY_SIZE)
def test_llama(device, group, name, tmp_path):
    sharding.check_scenario(device, group, name, tmp_path)


@on_ranks("cpu", world_size=1, preload="transformers")
@pytest.mark.parametrize("name", ANY_SIZE)
def test_llama_on_one_rank(device, group, name, tmp_path):
    sharding.check_scenario(device, group, name, tmp_path)

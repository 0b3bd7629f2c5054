"""Any value of any variable gives a result or one of our errors."""

from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from accelerators import DeviceUnavailableError, PlacementError, Ranks
from support.tpu import NATIVE, XLA, job, tpu

VARIABLES = [
    *("TPU_VISIBLE_CHIPS", "TPU_VISIBLE_DEVICES", "TPU_HOST_BOUNDS", "TPU_CHIPS_PER_HOST_BOUNDS", "TPU_TOPOLOGY"),
    *("TPU_PROCESS_BOUNDS", "TPU_CHIPS_PER_PROCESS_BOUNDS", "TPU_PROCESS_ADDRESSES", "TPU_PROCESS_PORT"),
    *("CLOUD_TPU_TASK_ID", "TPU_WORKER_ID", "TPU_WORKER_HOSTNAMES", "TPU_SKIP_MDS_QUERY", "TPU_ACCELERATOR_TYPE"),
    *("TORCH_TPU_TOPOLOGY", "TORCH_TPU_SLICEBUILDER_ADDRESSES", "PJRT_DEVICE", "XLA_USE_SPMD", "XLA_USE_BF16"),
]
pieces = st.sampled_from([*"0124,,,x:- \n\x1c²٣", "a:1", "b:2", "2,2,1", "99999999999", "9" * 5000])
values = st.lists(pieces, max_size=6).map("".join) | st.text(max_size=8)


@pytest.mark.parametrize("packages", [XLA, NATIVE], ids=["xla", "native"])
@settings(max_examples=150)
@given(env=st.dictionaries(st.sampled_from(VARIABLES), values, max_size=3))
def test_variables(packages, env):
    device = tpu("v5p", packages=packages, **env)
    assert "The probe of" not in (device.probe().reason or "")
    assert device.dtypes.autocast == "bfloat16"
    for ranks in (Ranks(), job(1, 2), job(5, 8, 4)):
        with suppress(DeviceUnavailableError, PlacementError):
            assert device.place(ranks).physical in {"0", "1", "2", "3"}
            assert 0 <= device.share(ranks)["task"] < ranks.world_size

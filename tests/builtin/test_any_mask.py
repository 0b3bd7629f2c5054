"""Any visibility variable gives a status, never a failed probe."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support.gpus import CUDA, MAX_1550, ROCM, XPU, amd, device_on, files, intel, machine, nvidia, visible

PIECES = (
    "0",
    "1",
    "2",
    "3",
    "17",
    "9" * 25,
    ",",
    ",",
    ".",
    "-",
    "+",
    " ",
    "GPU-",
    "GPU-a1",
    "GPU-ab01",
    "MIG-",
    "x",
    '"',
)
MASKS = st.lists(st.sampled_from(PIECES), max_size=8).map("".join) | st.text(max_size=12)
ROCM_MASKS = ["ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES"]
XPU_MASKS = ["ZE_AFFINITY_MASK", "ONEAPI_DEVICE_SELECTOR"]
MACHINES = {
    "nvidia": ("cuda", [nvidia(4), CUDA], ["CUDA_VISIBLE_DEVICES"]),
    "nodes alone": ("cuda", [files("/dev/nvidiactl", "/dev/nvidia1", "/dev/nvidia2"), CUDA], ["CUDA_VISIBLE_DEVICES"]),
    "amd": ("cuda", [amd(4), ROCM], ROCM_MASKS),
    "intel": ("xpu", [intel(MAX_1550, MAX_1550), XPU], XPU_MASKS),
    "intel, composite": ("xpu", [intel(MAX_1550, MAX_1550), XPU], [*XPU_MASKS, "ZE_FLAT_DEVICE_HIERARCHY"]),
}


@pytest.mark.parametrize(("name", "parts", "variables"), MACHINES.values(), ids=MACHINES)
@settings(max_examples=120)
@given(data=st.data())
def test_any_text(name, parts, variables, data):
    env = data.draw(st.dictionaries(st.sampled_from(variables), MASKS, min_size=1))
    if "ZE_FLAT_DEVICE_HIERARCHY" in variables:
        env["ZE_FLAT_DEVICE_HIERARCHY"] = "COMPOSITE"
    host = machine(*parts, **env)
    gpus = visible(host, name)
    if isinstance(gpus, list):
        assert 1 <= len(set(gpus)) == len(gpus) <= 4
    else:
        probe = device_on(host, name).probe()
        assert gpus in ("hidden", "broken")
        assert probe.remedy
        assert any(variable in probe.reason for variable in env)


@given(st.lists(st.sampled_from(["0", "1", "2", "3", " 1", "+2", "-0", "-1", "3x", "x", ""]), min_size=1, max_size=5))
def test_indices_agree_with_torchs_own_parser(entries):
    import torch

    mask = ",".join(entries)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CUDA_VISIBLE_DEVICES", mask)
        patch.setattr(torch.version, "hip", None)
        expected = [str(index) for index in torch.cuda._parse_visible_devices()]
    gpus = visible(machine(nvidia(4), CUDA, CUDA_VISIBLE_DEVICES=mask))
    assert (gpus if isinstance(gpus, list) else []) == expected

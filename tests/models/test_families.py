"""One of transformers' language models for each fault that made some wrong. `support.sweeps` runs them all."""

import pytest
import torch

from accelerators import DTypeError, compare
from support.ranks import forked, on_ranks

pytestmark = pytest.mark.frameworks


@on_ranks("trn1-xla", full="tpu-v4-xla", world_size=1)
@pytest.mark.parametrize(
    "name",
    [
        pytest.param("deepseek_v3", id="split and topk"),
        pytest.param("llama4_text", id="complex numbers"),
        pytest.param("deepseek_v32", id="cast"),
        pytest.param("mistral", id="slice"),
    ],
)
def test_a_family_gets_the_cpus_numbers(device, name):
    from support.sweeps import families

    families.check(device, name)


@on_ranks("gaudi3-eager", world_size=1, preload="transformers")
def test_gaudi_refuses_a_family_with_complex_numbers(device):
    from support.sweeps import families

    with pytest.raises(DTypeError, match="no complex numbers"):
        families.check(device, "deepseek_v2")


def compare_without_the_split_kernel():
    from accelerators import get_device
    from support.sweeps import families

    device = get_device()
    from accelerators.xla._operators import KERNELS

    del KERNELS["split_with_sizes"], KERNELS["as_strided"]
    return compare(device.to(families.build("deepseek_v3")), torch.arange(16).view(2, 8)).first


@pytest.mark.xla
@pytest.mark.presets
def test_compare_names_deepseeks_attention_where_split_is_wrong():
    first = forked(compare_without_the_split_kernel, preset="trn1-xla")
    assert (first.module, first.operator, first.phase) == ("model.layers.0.self_attn", "split", "forward")


@on_ranks("gaudi3-eager", world_size=1)
@pytest.mark.parametrize("operator", [torch.fft.fft2, torch.fft.irfft, "cfloat"], ids=["fft2", "irfft", "cfloat"])
def test_gaudi_refuses_the_operators_that_start_with_a_cast_to_complex(device, operator):
    ones = device.to(torch.ones(2, 2))
    with pytest.raises(DTypeError, match="no complex numbers"):
        ones.cfloat() if operator == "cfloat" else operator(ones)
    assert ones.cpu().cfloat().is_complex()


@on_ranks("gaudi3-eager", full="trn2-native", world_size=1)
def test_torchs_encoder_evaluates_with_a_padding_mask(device):
    layer = torch.nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)
    encoder, rows = torch.nn.TransformerEncoder(layer, 1).eval(), torch.randn(2, 3, 4)
    padding = torch.tensor([[False, False, True], [False, True, True]])
    with torch.no_grad():
        expected = encoder(rows, src_key_padding_mask=padding)
        found = device.to(encoder)(device.to(rows), src_key_padding_mask=device.to(padding))
    torch.testing.assert_close(found.cpu()[~padding], expected[~padding])

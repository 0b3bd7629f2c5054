"""TPU machines for the simulator. Each stand-in follows the vendor's source, which it names beside each behaviour.

- Paths under `torch_xla/` are those of pytorch/xla 2.9.0.
- Python files under `torch_tpu/` are those of the torch-tpu 0.2.0 wheel; C++ files, of google-pytorch/torch_tpu.
- libtpu has no public source. Its stand-in takes only what those two stacks are seen to give it.
"""

from accelerators.simulation import Preset
from accelerators_tpu.simulation._machines import V4, V6E

__all__: list[str] = []

PRESETS = [
    Preset(
        name="tpu-v4-xla",
        description="TPU v4-8 with torch-xla",
        device="tpu",
        snapshot=V4.snapshot,
        modules={"libtpu": f"{__name__}._libtpu"},
        setup=f"{__name__}._client:setup",
        requires={"torch-xla": "2.9"},
    ),
    Preset(
        name="tpu-v6e-native",
        description="TPU v6e-4 with torch-tpu",
        device="tpu",
        snapshot=V6E.snapshot,
        modules={
            "libtpu": f"{__name__}._libtpu",
            "torch_tpu": f"{__name__}.native._torch_tpu",
            "torch_tpu._loader": f"{__name__}.native._loader",
        },
        autoload="torch_tpu._loader:load",
        requires={"torch": "2.11"},
    ),
]

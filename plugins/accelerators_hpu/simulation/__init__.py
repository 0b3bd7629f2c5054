"""Gaudi machines for the simulator. Each stand-in names, beside each behaviour, the vendor's source that it follows.

Paths are those of HabanaAI/gaudi-pytorch-bridge 1.19.0; Python files are under python_packages/habana_frameworks/.
Where release 1.24 differs, it follows later commits of the same files.
"""

from accelerators.simulation import Preset
from accelerators_hpu.simulation._machines import GAUDI2, GAUDI3

__all__: list[str] = []

_MODULES = {
    f"habana_frameworks.{name}": f"{__name__}.habana.{stand_in}"
    for name, stand_in in {
        "autoload": "_autoload",
        "torch": "_torch",
        "torch.activity_profiler": "_profiler",
        "torch.core": "_core",
        "torch.distributed.hccl": "_hccl",
        "torch.hpu": "_hpu",
        "torch.hpu.metrics": "_metrics",
        "torch.hpu.random": "_random",
        "torch.utils.experimental": "_experimental",
        "torch.utils.internal": "_internal",
    }.items()
}

PRESETS = [
    Preset(
        name=name,
        description=description,
        device="hpu",
        snapshot=machine.snapshot,
        modules=_MODULES,
        autoload="habana_frameworks.autoload:__autoload",
        requires={"torch": "2.11"},
    )
    for name, description, machine in (
        ("gaudi2-lazy", "8 Gaudi 2 with release 1.20, in lazy mode", GAUDI2),
        ("gaudi3-eager", "8 Gaudi 3 with release 1.24, in eager mode", GAUDI3),
    )
]

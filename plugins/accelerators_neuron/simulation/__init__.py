"""Neuron machines for the simulator. Each stand-in follows the vendor's source, which it names beside each behaviour.

- "Runtime guide", "Data types" and "Persistent cache" are pages of the Neuron SDK's documentation.
- Paths under `torch_xla/` are those of pytorch/xla 2.9.0.
- Paths under `torch_neuronx/` in `native/` are those of aws-neuron/torch-neuronx, the native stack's repository.
"""

from accelerators.simulation import Preset
from accelerators_neuron.simulation._machines import TRN1, TRN2

__all__: list[str] = []

PRESETS = [
    Preset(
        name="trn1-xla",
        description="trn1.32xlarge with torch-neuronx on XLA",
        device="neuron",
        snapshot=TRN1.snapshot,
        modules={
            "libneuronxla": f"{__name__}.xla._libneuronxla",
            "libneuronxla.libneuronpjrt_path": f"{__name__}.xla._library_path",
            "libneuronxla.neuron_cc_cache": f"{__name__}.xla._cache_url",
            "torch_neuronx": f"{__name__}.xla._torch_neuronx",
            "torch_neuronx.parallel_compile.neuron_parallel_compile": f"{__name__}.xla._parallel_compile",
        },
        setup=f"{__name__}.xla._client:setup",
        requires={"torch-xla": "2.9"},
    ),
    Preset(
        name="trn2-native",
        description="trn2.48xlarge with the native torch-neuronx",
        device="neuron",
        snapshot=TRN2.snapshot,
        modules={
            "torch_neuronx": f"{__name__}.native._torch_neuronx",
            "torch_neuronx.metrics": f"{__name__}.native._metrics",
            "torch_neuronx.profiling": f"{__name__}.native._profiling",
            "torch_neuronx.neuron": f"{__name__}.native._neuron",
            "torch_neuronx.python_ops.nki_kernels.rng_state": f"{__name__}.native._rng_state",
        },
        autoload="torch_neuronx:_autoload",
        requires={"torch": "2.11"},
    ),
]

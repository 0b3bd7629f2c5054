"""Replaces the step in which Lightning turns its arguments into an accelerator and a precision plugin.

It offers a strategy no hook there, and decides by a fixed list of devices: it would autocast on the wrong device type,
and on a laptop with a GPU refuse every strategy of this family.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable
from typing import Any

from accelerators import ArgumentError, Device
from accelerators.integrations._lightning import OurStrategy

from .accelerator import DeviceAccelerator
from .precision import MIXED
from .strategy import SharedStrategy
from .upstream import fabric


def extend_connector(connector_class: Any, registry: Any, strategy_class: type[SharedStrategy]) -> None:
    """Also registers the strategy's names. Other strategies pass through untouched."""
    registry.register("accelerators", strategy_class, "Data parallel on any device", override=True)
    registry.register("accelerators_sharded", strategy_class, "Sharded on any device", override=True, shard=True)
    original = connector_class._check_config_and_set_final_flags

    @functools.wraps(original)
    def check_config(connector: Any, strategy: Any, *args: Any, **flags: Any) -> None:
        # Lightning would build it only after choosing an accelerator from its own list, which may be the CPU.
        if isinstance(strategy, str) and (name := strategy.strip().lower()) in registry:
            registered = registry[name]["strategy"]
            if isinstance(registered, type) and issubclass(registered, SharedStrategy):
                strategy = registry.get(name)
        if isinstance(strategy, strategy_class):
            flags |= _own_flags(connector, strategy, flags["accelerator"], flags["precision"], flags["plugins"])
        elif isinstance(strategy, OurStrategy):
            raise ArgumentError(
                f"This DeviceStrategy is from {type(strategy).__module__}. Import it from {strategy_class.__module__}."
            )
        original(connector, strategy, *args, **flags)

    connector_class._check_config_and_set_final_flags = check_config


def _own_flags(
    connector: Any, strategy: SharedStrategy, accelerator: Any, precision: Any, plugins: Any
) -> dict[str, Any]:
    plugins = list(plugins) if isinstance(plugins, Iterable) else [] if plugins is None else [plugins]
    strategy._attach(plugins)
    _require_agreement(connector, strategy._device, accelerator)
    plugins = [
        plugin for plugin in plugins if not isinstance(plugin, fabric.plugins.environments.slurm.SLURMEnvironment)
    ]
    for plugin in plugins:
        if isinstance(plugin, fabric.plugins.ClusterEnvironment):
            raise ArgumentError(f"DeviceStrategy reads the ranks itself. Remove {type(plugin).__name__} from plugins.")
    precision = fabric.connector._convert_precision_to_unified_args(precision)
    if precision in MIXED and not any(isinstance(plugin, fabric.plugins.Precision) for plugin in plugins):
        strategy._use_mixed_precision(precision)
    return {"accelerator": DeviceAccelerator(strategy._job), "precision": precision, "plugins": plugins}


def _require_agreement(connector: Any, device: Device, accelerator: Any) -> None:
    name = accelerator.strip().lower() if isinstance(accelerator, str) else None
    if name == "gpu":
        try:
            name = connector._choose_gpu_accelerator_backend()
        except Exception:  # The Trainer and Fabric raise different types where there is none.
            name = None
    if name not in ("auto", device.name):
        raise ArgumentError(
            f"accelerator={accelerator!r} conflicts with DeviceStrategy, which runs on {device.name}. Leave "
            "accelerator out, and choose with DeviceStrategy(device=NAME) or ACCELERATORS_DEVICE."
        )

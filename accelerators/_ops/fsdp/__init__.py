"""`Device.shard`. The engines are torch's and torch_xla's; this package prepares a module for either."""

from accelerators._ops.fsdp.eager import eager_engine
from accelerators._ops.fsdp.plan import Engine, Options, Plan, Unit
from accelerators._ops.fsdp.prepare import shard

__all__ = ["Engine", "Options", "Plan", "Unit", "eager_engine", "shard"]

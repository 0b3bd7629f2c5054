"""`shard` on torch_xla, by its `XlaFullyShardedDataParallel`."""

from accelerators.xla._fsdp.engine import xla_engine

__all__ = ["xla_engine"]

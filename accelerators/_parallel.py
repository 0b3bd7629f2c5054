"""A model that 0.1 pickled with its wrapper names this module."""

from accelerators._ops.wrappers import SingleRank

__all__ = ["SingleRank"]

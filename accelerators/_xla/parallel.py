"""In 0.1, XLA's wrapper could be pickled only in a world of one, where it just called its module."""

from accelerators._ops.wrappers import SingleRank as DataParallel

__all__ = ["DataParallel"]

"""Exact reductions and copies on backends that carry only some dtypes."""

"""A model that 0.1 pickled with its wrapper on XLA names a module of this package."""

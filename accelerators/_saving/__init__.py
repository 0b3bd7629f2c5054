"""The parts of `save_checkpoint` and `load_checkpoint`."""

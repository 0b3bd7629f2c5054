"""Saving and loading state in a form that opens on any device: single files, and the steps of a run."""

from accelerators.checkpoint._checkpoints import Checkpoints
from accelerators.checkpoint._single_file import load_checkpoint, save_checkpoint

__all__ = ["Checkpoints", "load_checkpoint", "save_checkpoint"]

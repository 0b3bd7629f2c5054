"""Saving and loading state in a form that opens on any device."""

from accelerators.checkpoint._single_file import load_checkpoint, save_checkpoint

__all__ = ["load_checkpoint", "save_checkpoint"]

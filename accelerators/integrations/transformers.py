"""Hugging Face transformers on any registered device: drop-in subclasses of `TrainingArguments` and `Trainer`."""

from accelerators.integrations._extras import needs_extra

with needs_extra("transformers"):
    from accelerators.integrations._huggingface.arguments import DeviceArguments
    from accelerators.integrations._huggingface.trainer import DeviceTrainer

__all__ = ["DeviceArguments", "DeviceTrainer"]

# Saved arguments are pickles, which must go on finding their class.
DeviceArguments.__module__ = __name__

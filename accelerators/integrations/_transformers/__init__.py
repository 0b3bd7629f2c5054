"""The transformers adapter. It trains with the Accelerate adapter, in `_huggingface`."""

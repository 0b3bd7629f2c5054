"""The collectives, on nested containers of tensors and numbers and on objects."""

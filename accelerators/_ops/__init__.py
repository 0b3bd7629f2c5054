"""What `BaseDevice` does with tensors and modules. Each module here imports torch, so it is loaded at first use."""

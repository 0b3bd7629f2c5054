"""Stand-ins for torch-tpu."""

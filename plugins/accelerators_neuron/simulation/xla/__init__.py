"""Stand-ins for the packages that AWS adds to the real torch_xla."""

"""The private parts of the Ray adapter."""

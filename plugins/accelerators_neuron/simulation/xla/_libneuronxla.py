"""Stands in for `libneuronxla`. Once it imports, torch_xla runs its own Neuron set-up (torch_xla/__init__.py)."""


def configure_environment() -> None:
    """That set-up calls this. It prepares the compiler and the PJRT library, neither of which runs here."""

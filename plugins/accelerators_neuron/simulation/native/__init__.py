"""Stand-ins for the native torch-neuronx."""

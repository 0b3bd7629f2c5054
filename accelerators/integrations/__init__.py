"""Adapters that run a framework on any registered device. Each imports its framework only when it is imported."""

"""The implementations of `Host`."""

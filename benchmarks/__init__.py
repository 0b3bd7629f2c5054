"""What the library costs, beside what it replaces. Run `nox -s bench`."""

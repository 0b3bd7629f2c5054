"""What torch says of its own build, read without importing it."""

from __future__ import annotations

import ast
import os
from collections.abc import Callable
from importlib import machinery


def read_version_file(read: Callable[[str], str | None]) -> dict[str, str]:
    """The strings that `torch/version.py` assigns. The metadata of a CUDA wheel does not say that it is one."""
    spec = machinery.PathFinder.find_spec("torch")
    if spec is None or spec.origin is None:
        return {}
    try:
        statements = ast.parse(read(os.path.join(os.path.dirname(spec.origin), "version.py")) or "").body
    except (SyntaxError, ValueError):
        return {}
    found = {}
    for statement in statements:
        match statement:
            case (
                ast.Assign(targets=[ast.Name(id=name)], value=ast.Constant(value=str(value)))
                | ast.AnnAssign(target=ast.Name(id=name), value=ast.Constant(value=str(value)))
            ):
                found[name] = value
    return found

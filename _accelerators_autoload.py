"""The simulator's `torch.backends` entry point.

Every `import torch` on the machine runs this, so it stands outside the package and imports nothing unless asked to.
"""

import os


def autoload() -> None:
    if os.environ.get("ACCELERATORS_SIMULATE", "").strip():
        from accelerators.simulation._engine import on_torch_import

        on_torch_import()

"""The copy of Lightning that these modules extend: `lightning` and `pytorch_lightning` share no class."""

from typing import TYPE_CHECKING

if TYPE_CHECKING or __name__.endswith("._lightning.upstream"):
    import lightning.fabric as fabric
    import lightning.pytorch as pl

    DISTRIBUTION = "lightning"
else:
    import lightning_fabric as fabric
    import pytorch_lightning as pl

    DISTRIBUTION = "pytorch-lightning"

__all__ = ["DISTRIBUTION", "fabric", "pl"]

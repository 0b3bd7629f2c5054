"""`Loader`: what `Device.loader` returns."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from typing import Any, TypeVar

T = TypeVar("T")


class Loader(ABC):
    """This rank's batches, on the device. It has a length where the `DataLoader` has one."""

    epoch: int
    """The number of finished epochs."""
    valid: int
    """How many rows of the latest batch are real samples. They come before the fillers."""

    @abstractmethod
    def __iter__(self) -> Iterator[Any]: ...

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def gather(self, data: T) -> T:
        """Every rank's real rows for the latest batch, in order. `data` holds tensors or lists."""

    @abstractmethod
    def state_dict(self) -> dict[str, Any]:
        """The position after the batches that the loop has received."""

    @abstractmethod
    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from the next sample, on any world size."""

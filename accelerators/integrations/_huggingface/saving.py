"""An `Accelerator`'s files. They are written from host tensors, since a lazy device's have no storage to read."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator, checkpointing
from accelerate.utils import MODEL_NAME, SAFE_MODEL_NAME, recursively_apply
from safetensors.torch import load_file

from accelerators import load_checkpoint, plugin_utils, save_checkpoint
from accelerators.integrations._huggingface.state import current_group

Folder = str | os.PathLike[str]


class PortableFiles(Accelerator):  # type: ignore[misc]
    def get_state_dict(self, model: torch.nn.Module, unwrap: bool = True) -> dict[str, Any]:
        return host_weights(self.unwrap_model(model) if unwrap else model)

    def save(self, obj: Any, f: Any, safe_serialization: bool = False) -> None:
        current_group().device.mark_step()
        writes = self.is_local_main_process if self.project_configuration.save_on_each_node else self.is_main_process
        if skipped_in_dry_run(f) or not writes:
            return
        if safe_serialization or not isinstance(f, str | os.PathLike):
            super().save(_to_host(obj), f, safe_serialization)
        else:
            save_checkpoint(obj, f, collective=False)

    def save_model(self, model: torch.nn.Module, save_directory: Folder, *args: Any, **kwargs: Any) -> None:
        if not skipped_in_dry_run(save_directory):
            super().save_model(model, save_directory, *args, **kwargs)

    def save_state(self, output_dir: str | None = None, *args: Any, **kwargs: Any) -> Any:
        if skipped_in_dry_run(output_dir or self.project_dir):
            return None
        with self._writing_state():
            folder = super().save_state(output_dir, *args, **kwargs)
        save_generators(folder)
        return folder

    def load_state(self, input_dir: str | None = None, load_kwargs: Any = None, **options: Any) -> None:
        folders: list[Folder] = []

        def load_models(models: list[torch.nn.Module], folder: Folder) -> None:
            folders.append(folder)
            for index, model in enumerate(models):
                _load_weights(model, Path(folder), f"_{index}" if index else "", options.get("strict", True))
            models.clear()

        # Registered last, so that it gets the models that the user's own hooks have left.
        with self.register_load_state_pre_hook(load_models):
            super().load_state(input_dir, load_kwargs, **options)
        load_generators(folders[0])

    @contextmanager
    def _writing_state(self) -> Iterator[None]:
        """Accelerate's writer has no hooks. It bypasses `save`, and asks the device for a function that some lack."""

        def save(obj: Any, f: Any, save_on_each_node: bool = False, safe_serialization: bool = False) -> None:
            self.save(obj, f, safe_serialization)

        originals = checkpointing.save, checkpointing.get_torch_accelerator_backend
        checkpointing.save, checkpointing.get_torch_accelerator_backend = save, lambda: (None, None)
        try:
            yield
        finally:
            checkpointing.save, checkpointing.get_torch_accelerator_backend = originals


def _to_host(data: Any) -> Any:
    """Nested containers with their tensors on the CPU. A tensor that occurs twice is copied once."""
    current_group().device.mark_step()
    copies: dict[int, torch.Tensor] = {}

    def copy(tensor: torch.Tensor) -> torch.Tensor:
        if id(tensor) not in copies:
            copies[id(tensor)] = tensor.detach().cpu()
        return copies[id(tensor)]

    return recursively_apply(copy, data)


def host_weights(model: torch.nn.Module) -> dict[str, Any]:
    weights = model.state_dict(keep_vars=True)  # The parameters themselves, so that tied ones can be told.
    weights.update(_to_host(dict(weights)))
    return weights


def skipped_in_dry_run(target: object) -> bool:
    return plugin_utils.skipped_in_dry_run(current_group().device, target)


def save_generators(folder: Folder) -> None:
    """The frameworks save the generators of only those devices that they know."""
    device = current_group().device
    os.makedirs(folder, exist_ok=True)
    save_checkpoint(device.get_rng_state(), _generator_file(folder), device=device, collective=False)


def load_generators(folder: Folder) -> bool:
    """Returns whether the folder holds this rank's generators."""
    if found := _generator_file(folder).is_file():
        current_group().device.set_rng_state(load_checkpoint(_generator_file(folder)))
    return found


def _generator_file(folder: Folder) -> Path:
    return Path(folder, f"device_rng_state_{current_group().rank}.pt")


def _load_weights(model: torch.nn.Module, folder: Path, suffix: str, strict: bool) -> None:
    """safetensors keeps one name of a tied weight, and would look for the others by their storage."""
    safe = folder / f"{SAFE_MODEL_NAME}{suffix}.safetensors"
    weights = load_file(safe) if safe.exists() else load_checkpoint(folder / f"{MODEL_NAME}{suffix}.bin")
    own = model.state_dict(keep_vars=True)
    saved = {id(tensor): weights[name] for name, tensor in own.items() if name in weights}
    weights.update({name: saved[id(tensor)] for name, tensor in own.items() if id(tensor) in saved})
    model.load_state_dict(weights, strict=strict)

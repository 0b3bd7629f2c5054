"""The `hpu` device. Most machines have no Gaudi, so code that needs a card is imported late."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cache, cached_property
from types import ModuleType
from typing import TYPE_CHECKING, Any, TypeVar

from accelerators import (
    ArgumentError,
    BaseDevice,
    DeviceUnavailableError,
    DTypePolicy,
    Memory,
    Placement,
    Probe,
    Ranks,
)
from accelerators.plugin_utils import ProbeBuilder, release
from accelerators_hpu._hardware import GAUDI1, Card, explain_no_cards, find_cards
from accelerators_hpu._software import MODE, installed_mode, keeps_int64, mode_of, require_software, tidied_switches
from accelerators_hpu._vendor_writes import DISTRIBUTION, MODULE_ID, VISIBLE

if TYPE_CHECKING:
    import torch

T = TypeVar("T")

# hccl reduces every other dtype in float32; float16 too, except in later releases.
_REDUCIBLE = frozenset({"float32", "bfloat16"})
# The first release whose torch can tell `fully_shard` to reduce with sums. Older releases of hccl have no average.
_FIRST_TO_SHARD = (1, 23)


class Gaudi(BaseDevice):
    name = device_type = "hpu"
    distributed_backend = "hccl"
    visibility_variable = VISIBLE

    _lazy_core: ModuleType | None = None
    """`habana_frameworks.torch.core`, once it has loaded in lazy mode."""

    def probe(self) -> Probe:
        with ProbeBuilder() as probe:
            if not (cards := find_cards(self.host)):
                probe.model, error = explain_no_cards(self.host)
                raise error
            probe.model = cards[0].model
            probe.stack = installed_mode(self.host)
            probe.count = self._count_usable(cards)
        return probe.result

    @property
    def dtypes(self) -> DTypePolicy:
        has_int64 = True
        with suppress(DeviceUnavailableError):  # The probe reports a malformed variable.
            has_int64 = keeps_int64(self.host, self._model, self._mode)
        return _policy(has_int64, has_float16=self._model != GAUDI1)

    @property
    def static_shapes(self) -> bool:
        return self._mode == "lazy"

    @property
    def capabilities(self) -> frozenset[str]:
        return frozenset({"split"} if self._sharding_obstacle() else {"shard", "mesh", "split"})

    def remedy_for(self, capability: str) -> str | None:
        return self._sharding_obstacle() if capability in ("shard", "mesh") else None

    def place(self, ranks: Ranks) -> Placement:
        from accelerators_hpu._cards import find_modules, pinned_module, spell

        self.visible_index(Ranks())  # Raises unless the device is available.
        modules = find_modules(self.host, find_cards(self.host))
        for fault in modules.left_out:
            warnings.warn(f"A Gaudi card is left out. {fault}", stacklevel=1)
        pinned = pinned_module(self.host, modules, ranks)
        module = list(modules.addresses)[self.visible_index(ranks)] if pinned is None else pinned
        unique_id = modules.addresses[module]
        if pinned is not None and ranks.local_world_size != 1:
            # If several ranks inherited one value, the error about a shared card then names the variable.
            unique_id = f"{unique_id or 'hpu'} ({MODULE_ID}={pinned})"
        env, tidy = {MODULE_ID: str(module)}, spell(modules.addresses)
        if self.host.env.get(VISIBLE, tidy) != tidy:
            env[VISIBLE] = tidy
        return Placement("hpu:0", physical=str(module), unique_id=unique_id, env=env)

    def import_env(self, ranks: Ranks) -> Mapping[str, str]:
        from accelerators_hpu._configure import tidied_op_lists

        env = tidied_switches(self.host) | tidied_op_lists(self.host.env)
        if VISIBLE in self.host.env:
            # Without a module id, the import indexes the list by local rank, which fails if a scheduler gave each rank
            # only its own card. The import claims no card, so any id will do until the placement replaces it.
            env[MODULE_ID] = self.host.env.get(MODULE_ID, "0")
        return env

    def load_runtime(self, ranks: Ranks, placement: Placement) -> None:
        from accelerators_hpu._runtime import start

        self._lazy_core = start(self.host, self.probe(), self.dtypes, ranks, placement)
        # In lazy mode, another thread reads the source of a large non-blocking copy after the call has returned.
        self.async_copies = self._lazy_core is None

    def bind_thread(self, placement: Placement) -> None:
        """A process has one card. `hpu.set_device` would only rewrite the module id, or fail on it."""

    def step(
        self,
        optimizer: torch.optim.Optimizer,
        closure: Callable[[], Any] | None = None,
        *,
        scaler: torch.amp.GradScaler | None = None,
        zero_grad: bool = False,
    ) -> Any:
        """Lazy mode wants one mark between the backward pass and the update, and another after the update."""
        if closure is None:
            self.mark_step()
            return super().step(optimizer, scaler=scaler, zero_grad=zero_grad)

        def marked() -> Any:
            loss = closure()
            self.mark_step()
            return loss

        return super().step(optimizer, marked, scaler=scaler, zero_grad=zero_grad)

    def mark_step(self) -> None:
        super().mark_step()
        if self._lazy_core:
            self._lazy_core.mark_step()

    def memory(self) -> Memory:
        self.activate()
        import habana_frameworks.torch.hpu as hpu

        statistics = hpu.memory_stats()
        return Memory(used=statistics["InUse"], peak=statistics["MaxInUse"], total=statistics["Limit"])

    def compile(self, module: T, **options: Any) -> T:
        self.activate()
        if self._lazy_core:
            return module
        if options.get("backend") == "inductor":
            raise ArgumentError("Gaudi does not support the backend 'inductor'. Leave it out to get 'hpu_backend'.")
        return super().compile(module, **{"backend": "hpu_backend"} | options)

    @cached_property
    def _model(self) -> str | None:
        return next((card.model for card in find_cards(self.host)), None)

    @cached_property
    def _bridge_version(self) -> str | None:
        return self.host.package_version(DISTRIBUTION)

    @property
    def _mode(self) -> str | None:
        """As `probe().stack`, but without reading a file, since every collective asks for `dtypes`."""
        try:
            return mode_of(self._bridge_version, self.host.env)
        except DeviceUnavailableError:  # The probe reports a malformed variable.
            return None

    def _sharding_obstacle(self) -> str | None:
        """What the user must change to get FSDP and DTensor, which Intel supports only in eager mode."""
        if self._model == GAUDI1:
            return "Intel supports sharding from Gaudi 2 on; on this card, use data_parallel()."
        steps = []
        if release(self._bridge_version) < _FIRST_TO_SHARD:
            steps.append(f"install Intel's Gaudi software {'.'.join(map(str, _FIRST_TO_SHARD))} or later")
        if self._mode == "lazy":
            steps.append(f"switch to eager mode by setting {MODE}=0 before the process starts")
        return f"To use it, {', and '.join(steps)}." if steps else None

    def _count_usable(self, cards: list[Card]) -> int:
        from accelerators_hpu._cards import find_modules, requested_module

        count = len(find_modules(self.host, cards).addresses)
        require_software(self.host)
        requested_module(self.host)
        keeps_int64(self.host, None, None)
        return count


@cache
def _policy(has_int64: bool, *, has_float16: bool) -> DTypePolicy:
    return DTypePolicy(
        narrowed={"float64": "float32", **({} if has_int64 else {"int64": "int32"})},
        autocast_alternatives=frozenset({"float16"} if has_float16 else ()),
        reducible=_REDUCIBLE,
    )

"""Stands in for `libneuronxla.neuron_cc_cache`, as Ray's train/torch/xla/config.py and AWS's own tool call it."""

from __future__ import annotations

from accelerators_neuron.simulation.xla import _cache


class CacheUrl:
    def __init__(self, url: str) -> None:
        self.url = url

    @classmethod
    def get_cache_url(cls, cache_dir: str | None = None) -> CacheUrl:
        return cls(_cache.locate(cache_dir))

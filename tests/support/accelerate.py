"""Ranks that the tests of the Accelerate adapter share, and a new accelerator for each test."""

import pytest

from support.ranks import Job, jobs, on_ranks

# The variable also keeps these ranks apart from other tests', since the adapter changes Accelerate for good.
_OPTIONS = {"preload": "transformers", "env": {"HF_HUB_OFFLINE": "1", "ACCELERATE_LOG_LEVEL": "warning"}}


def accelerate_job(preset="cpu", world_size=None):
    return Job(preset, world_size, **_OPTIONS)


def accelerate_jobs(*presets, floor=(), **options):
    """Those in `floor` also run with the oldest frameworks."""
    return [
        pytest.param(*each.values, id=each.id, marks=[*each.marks, *[pytest.mark.floor] * (each.id in floor)])
        for each in jobs(*presets, **options, **_OPTIONS)
    ]


def on_accelerate_ranks(*presets, **options):
    return on_ranks(*presets, **options, **_OPTIONS)


def fresh_accelerator(**options):
    from accelerate.state import AcceleratorState, GradientState

    from accelerators.integrations.accelerate import create_accelerator

    AcceleratorState._reset_state()
    GradientState._reset_state()
    return create_accelerator(**options)

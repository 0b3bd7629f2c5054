"""Contracts on random numbers, which resuming and recomputing must repeat."""

from __future__ import annotations

import io
import random

import torch
from torch.nn.functional import dropout

from accelerators._contracts.training import TOLERANCE, small_model
from accelerators._contracts.trial import Trial


def random_state(trial: Trial) -> str:
    device = trial.device

    def draw() -> dict[str, object]:
        mask = dropout(trial.to(torch.ones(64)))
        device.mark_step()
        return {"Python": random.random(), "torch": torch.rand(()).item(), "the device": mask.tolist()}

    device.manual_seed(7)
    first = draw()
    file = io.BytesIO()
    torch.save(device.get_rng_state(), file)
    second = draw()
    device.manual_seed(8)
    reseeded = draw()
    device.manual_seed(7)
    again = draw()
    draw()
    file.seek(0)
    device.set_rng_state(torch.load(file, weights_only=True))
    resumed = draw()
    for source in first:
        trial.expect(first[source] != second[source], f"{source} drew the same numbers twice")
        trial.expect(first[source] != reseeded[source], f"{source} drew the same numbers from another seed")
        trial.expect(first[source] == again[source], f"manual_seed() does not seed {source}")
        trial.expect(second[source] == resumed[source], f"set_rng_state() does not restore {source}")
    return "a seed or a saved state repeats Python's, torch's and the device's numbers"


def recompute(trial: Trial) -> str:
    device, model = trial.device, trial.to(small_model(seed=0))
    calls: list[None] = []

    def block(inputs: torch.Tensor) -> torch.Tensor:
        calls.append(None)
        outputs: torch.Tensor = model(dropout(inputs))
        return outputs

    gradients = []
    for recomputed in (False, True):
        device.manual_seed(3)
        model.zero_grad()
        inputs = trial.to(torch.ones(4, 8))
        (device.recompute(block, inputs) if recomputed else block(inputs)).square().sum().backward()
        device.mark_step()
        gradients.append(model.get_parameter("0.weight").grad)
    trial.expect_equal("the number of forward passes, one plain and one recomputed,", len(calls), 3)
    if gradients[0] is None or gradients[1] is None:
        trial.problems.append("a parameter has no gradient when no input of recompute() requires one")
    else:
        trial.expect_close("with dropout, the recomputed gradient", gradients[1], gradients[0], TOLERANCE)
    return "gives the same gradients, dropout included"

"""The training members on the CPU. The conformance kit has what every device must do."""

import pytest
import torch

from accelerators import ArgumentError, DTypeError, PlacementError, get_device
from support.forks import forked


@pytest.mark.parametrize("seed", [-1, 2**32, 1.5, "1", None, True])
def test_a_seed_out_of_range(seed):
    with pytest.raises(ArgumentError, match=r"The seed is .* from 0 to 4294967295"):
        get_device("cpu").manual_seed(seed)


def repeat_numpy():
    import numpy

    device = get_device()
    device.manual_seed(numpy.int64(2**32 - 1))
    state = device.get_rng_state()
    draws = [numpy.random.normal()]
    for restore in (lambda: device.set_rng_state(state), lambda: device.manual_seed(2**32 - 1)):
        restore()
        draws.append(numpy.random.normal())
    with pytest.warns(UserWarning, match="saved on hpu"):
        device.set_rng_state(state | {"device": "hpu"})
    return [*draws, numpy.random.normal()]


def test_numpy_is_seeded_and_restored_also_from_another_device():
    assert len(set(forked(repeat_numpy))) == 1


def step_three_ways():
    device, weight = get_device(), torch.nn.Parameter(torch.zeros(()))
    optimizer, scaler = torch.optim.SGD([weight], lr=1), torch.amp.GradScaler("cpu", init_scale=8)

    def closure():
        optimizer.zero_grad()
        weight.backward()
        return "loss"

    history = [device.step(optimizer, closure), weight.item()]
    for factor in (1, float("inf")):
        optimizer.zero_grad()
        scaler.scale(weight * factor).backward()
        device.step(optimizer, scaler=scaler)
        history += [weight.item(), scaler.get_scale()]
    return history


def test_step_takes_a_closure_and_drives_a_scaler():
    assert forked(step_three_ways) == ["loss", -1, -2, 8, -2, 4]


def refuse():
    device = get_device()
    with pytest.raises(DTypeError, match=r"no autocast to float64\. Use bfloat16 or float16 or enabled=False"):
        device.autocast(torch.float64)
    with pytest.raises(ArgumentError, match="not a state that get_rng_state"):
        device.set_rng_state({"torch": 1})
    with pytest.raises(ArgumentError, match="no option find_unused"):
        device.data_parallel(torch.nn.Linear(1, 1), find_unused=True)
    with pytest.raises(PlacementError, match="weight is on meta"):
        device.data_parallel(torch.nn.Linear(1, 1, device="meta"))


def test_bad_arguments_are_refused():
    forked(refuse)


def activate_on_old_torch():
    torch.__version__ = "2.4.1+cpu"
    with pytest.raises(Exception, match=r"torch 2\.4\.1\+cpu is too old. Install torch 2\.5") as raised:
        get_device().activate()
    return type(raised.value).__name__


def test_an_old_torch_is_refused_at_activation():
    assert forked(activate_on_old_torch) == "DeviceUnavailableError"

"""The kit fails, and says why, on plugins that are wrong on purpose."""

import textwrap

import pytest

from accelerators.testing import DeviceConformance
from support.example import plugins_env

TEMPLATE = """
import os, socket, subprocess
from accelerators import BaseDevice, Placement, Probe, hookimpl

class Sound(BaseDevice):
    name, device_type, distributed_backend = "wrong", "cpu", "gloo"
    def probe(self):
        return Probe("available", 2)
    def place(self, ranks):
        return Placement("cpu", str(self.visible_index(ranks)))

class Wrong(Sound):
{body}

@hookimpl
def accelerators_devices(host):
    return [Wrong(host)]
"""


def kit(folder, body):
    env = plugins_env(folder, wrong=TEMPLATE.format(body=textwrap.indent(textwrap.dedent(body), "    ")))
    options = {"device_name": "wrong", "env": env, "compile_options": {"backend": "eager"}}
    return type("Kit", (DeviceConformance,), options)()


def fails(message):
    return pytest.raises(pytest.fail.Exception, match=message)


@pytest.mark.parametrize(
    ("effect", "message"),
    [
        ("os.environ['WRONG_READY'] = '1'", "wrote the variable WRONG_READY"),
        ("import torch", "imported torch"),
        ("socket.socket().close()", "opened a socket"),
        ("subprocess.run(['true'])", "started the process true"),
        ("open('/dev/zero').close()", "opened the device node /dev/zero"),
    ],
)
def test_a_probe_with_side_effects(tmp_path, effect, message):
    with fails(message):
        kit(tmp_path, f"def probe(self):\n    {effect}\n    return super().probe()").test_looking_is_free()


@pytest.mark.quick
@pytest.mark.parametrize(
    ("otherwise", "message"),
    [
        (
            "return Probe('no_software', reason='pluggy is missing')",
            "vendor's packages says no_software but gives no remedy",
        ),
        ("return Probe('no_hardware')", "gives no reason"),
        ("raise KeyError('version')", "because it raised.*KeyError"),
    ],
)
def test_a_probe_that_does_not_explain_itself(tmp_path, otherwise, message):
    body = f"""
        def probe(self):
            if self.host.package_version("pluggy"):
                return super().probe()
            {otherwise}
    """
    with fails(message):
        kit(tmp_path, body).test_probe_explains_itself()


@pytest.fixture(scope="module")
def sloppy(tmp_path_factory):
    """Several faults in one plugin, since each job costs seconds."""
    body = """
        def place(self, ranks):
            return Placement("cpu", "0")
        def to(self, data, non_blocking=False):
            import torch
            data = super().to(data)
            return data.int().long() if getattr(data, "dtype", None) == torch.int64 else data
        def data_parallel(self, module):
            import contextlib, torch
            wrapper = torch.nn.Sequential()
            wrapper.module, wrapper.no_sync = module, contextlib.nullcontext
            return wrapper
        def autocast(self, dtype=None, enabled=True):
            raise NotImplementedError("no autocast yet")
        def set_rng_state(self, state):
            pass
        capabilities = frozenset({"shard", "mesh", "split"})
        def new_group(self, groups, timeout):
            import torch.distributed as dist
            return dist.group.WORLD
        def clip_grad_norm(self, model, max_norm):
            return sum(each.grad.to_local().square().sum() for each in model.parameters()).sqrt()
    """
    return kit(tmp_path_factory.mktemp("sloppy"), body)


def test_two_ranks_on_one_device(sloppy):
    with fails("puts two of 2 ranks on one device"):
        sloppy.test_place_gives_each_rank_its_own_device()
    with fails(r"ranks \[0, 1\] share the physical device 0"):
        sloppy.test_several_ranks("placement")


@pytest.mark.parametrize(
    ("contract", "message"),
    [
        ("dtypes", "stores int64 in fewer bits than its DTypePolicy says, so declare that in `narrowed`"),
        ("training", r"when backward\(\) returns, the gradient is off"),
        ("autocast", "NotImplementedError: no autocast yet"),
        ("random state", r"set_rng_state\(\) does not restore"),
        ("split", "subgroup"),
        ("mesh", "axis|mesh"),
        ("shard", "a sharded model's (gradient norm|update) is off"),
    ],
)
def test_a_broken_contract_is_named(sloppy, contract, message):
    with fails(message):
        sloppy.test_several_ranks(contract)


def test_the_other_contracts_still_run(sloppy):
    for contract in ("barrier", "checkpoint", "close"):
        sloppy.test_several_ranks(contract)


def test_a_device_that_is_not_installed():
    with fails("No device is named 'absent'"):
        type("Kit", (DeviceConformance,), {"device_name": "absent"})().test_protocol()

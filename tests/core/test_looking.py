"""Looking is free: no torch, no vendor code, no change to the environment, no socket, no process."""

import pytest

from support.example import plugins_env
from support.processes import rank_env, run_python

pytestmark = pytest.mark.quick

PRESETS = ["trn1-xla", "trn2-native", "gaudi2-lazy", "gaudi3-eager", "tpu-v4-xla", "tpu-v6e-native"]

LOOK = """
    import contextlib, io, json, os, sys
    events, before = [], dict(os.environ)

    def watch(event, arguments):
        touches_node = event == "open" and str(arguments[0]).startswith("/dev/")
        starts_process = event.startswith(("subprocess.", "os.fork", "os.exec", "os.system", "os.posix_spawn"))
        if touches_node or starts_process or event.startswith(("socket.", "os.putenv", "os.unsetenv")):
            events.append(event)

    sys.addaudithook(watch)
    import accelerators
    from accelerators.cli import main

    device = accelerators.get_device()
    device.probe(), device.place(accelerators.get_ranks()), device.dtypes, isinstance(device, accelerators.Device)
    with contextlib.redirect_stdout(io.StringIO()):
        assert main(["doctor"]) == 0
    heavy = [name for name in sys.modules if name.startswith(("torch", "numpy", "habana", "libneuron", "libtpu"))]
    print(json.dumps(events + heavy + ["environment"] * (before != dict(os.environ))))
"""


@pytest.mark.parametrize("preset", ["", *PRESETS])
def test_looking_is_free(preset):
    assert run_python(LOOK, env=rank_env(1, 4, 29500) | {"ACCELERATORS_SIMULATE": preset}).json() == []


def test_the_watch_sees_a_plugin_that_does_more(tmp_path):
    source = """
        import os, socket, subprocess, accelerators
        os.environ["MINE"] = "1"
        socket.socket().close()
        subprocess.run(["true"])
        accelerators_presets = accelerators.hookimpl(lambda: [])
    """
    seen = run_python(LOOK, env=plugins_env(tmp_path, eager=source)).json()
    assert {"os.putenv", "socket.__new__", "subprocess.Popen", "environment"} <= set(seen)


def test_torch_s_entry_point_imports_nothing_unless_simulating():
    script = "import sys, _accelerators_autoload as a; a.autoload(); assert 'accelerators' not in sys.modules"
    run_python(script).check()

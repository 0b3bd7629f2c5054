"""One process on Trainium, where Lightning takes torch_xla for a sign of a TPU."""

import json

import pytest

from support.lightning_runs import OFFLINE
from support.processes import python, run

pytestmark = [pytest.mark.frameworks, pytest.mark.xla]

PRELUDE = """
import json, logging
from pathlib import Path
from unittest import mock

import lightning
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.demos import BoringModel
from accelerators.integrations import fabric
from accelerators.integrations.lightning import DeviceStrategy

class Model(BoringModel):
    def on_train_batch_end(self, *arguments):
        self.trained_on = self.layer.weight.device.type

quiet = dict(logger=False, enable_progress_bar=False, enable_model_summary=False, limit_val_batches=0)
"""

START_UP = """
from torch_xla._internal import tpu

lookup = mock.patch.object(tpu, "_get_metadata", side_effect=ConnectionError("mocked")).start()
messages = []
handler = logging.Handler()
handler.emit = lambda record: messages.append(record.getMessage())
for name in ("lightning.pytorch", "lightning.fabric"):
    logging.getLogger(name).addHandler(handler)

def observe(action):
    messages.clear()
    lookup.reset_mock()
    action()
    return {"messages": list(messages), "lookups": [call.args[0] for call in lookup.call_args_list]}

def ours():
    lightning.Trainer(strategy=DeviceStrategy(), max_steps=2, **quiet).fit(model)
    lightning.Fabric(strategy=fabric.DeviceStrategy()).launch()

model = Model()
report = {"ours": observe(ours), "device": model.trained_on}
report["stock"] = observe(lambda: lightning.Trainer(accelerator="cpu", **quiet))
print(json.dumps(report))
"""

DRY_RUN = """
for name in ("older.ckpt", "last.ckpt"):
    Path(name).write_text("from a real run")
saver = ModelCheckpoint(".", save_last="link", enable_version_counter=False)
trainer = lightning.Trainer(strategy=DeviceStrategy(), max_steps=2, callbacks=saver, **quiet)
trainer.fit(Model())
trainer.strategy.remove_checkpoint("older.ckpt")
"""


def on_trainium(script, folder, **env):
    env |= {"ACCELERATORS_SIMULATE": "trn1-xla"}
    return run([OFFLINE, *python(PRELUDE + script)], env=env, cwd=folder)


def test_start_up_neither_announces_a_tpu_nor_asks_a_metadata_server(tmp_path):
    finished = on_trainium(START_UP, tmp_path, TPU_SKIP_MDS_QUERY=None)
    report = finished.json()
    assert report["device"] == "xla"
    assert report["ours"]["lookups"] == []
    assert "TPU" not in json.dumps(report["ours"]["messages"])
    assert sum(message.startswith("Using neuron") for message in report["ours"]["messages"]) == 2
    # Without the strategy both happen, so the checks above can fail.
    assert report["stock"]["lookups"] == ["tpu-env"]
    assert "TPU" in json.dumps(report["stock"]["messages"])


def test_a_dry_run_leaves_checkpoints_as_they_were(tmp_path):
    finished = on_trainium(DRY_RUN, tmp_path, NEURON_EXTRACT_GRAPHS_ONLY="1").check()
    assert {path.name: path.read_text() for path in tmp_path.glob("*.ckpt")} == {
        "older.ckpt": "from a real run",
        "last.ckpt": "from a real run",
    }
    assert "was not written" in finished.stderr

"""The plugin against the real torch_xla, and the preset tpu-v4-xla. tests/xla trains on the same preset."""

from pathlib import Path

import pytest

from support.tpu import assert_passed, checks_in, run_on_preset

PRESET = "tpu-v4-xla"
MAPPING, PLAIN = (Path(__file__).with_name(name) for name in ("mapping_checks.py", "plain_xla_checks.py"))

pytestmark = pytest.mark.xla


@pytest.fixture(scope="module")
def mapping():
    return run_on_preset(None, MAPPING, {"PJRT_DEVICE": "CPU"})


@pytest.fixture(scope="module")
def plain_job():
    torchrun = {"TORCHELASTIC_RUN_ID": "none", "TPU_PROCESS_BOUNDS": "1,2,1"}
    return run_on_preset(PRESET, PLAIN, torchrun, torchrun)


@pytest.mark.parametrize("check", checks_in(MAPPING))
def test_mapping(mapping, check):
    assert_passed(mapping, check)


@pytest.mark.parametrize("check", checks_in(PLAIN))
def test_plain_code(plain_job, check):
    assert_passed(plain_job, check)


def test_ranks_that_nothing_bound_to_a_chip_fight_over_it_and_a_later_mask_does_not_help():
    script = """
        import os, torch, torch_xla
        from support.tpu import report
        torch.distributed.init_process_group("gloo")
        torch.ones(1, device="xla")
        os.environ["TPU_VISIBLE_CHIPS"] = os.environ["LOCAL_RANK"]
        try:
            outcome = f"holds {torch_xla.device_count()} chips"
        except RuntimeError as error:
            outcome = str(error)
        torch.distributed.barrier()
        report(outcome)
    """
    loser, winner = sorted(run_on_preset(PRESET, script, {}, {}))
    assert "already in use" in loser
    assert winner == "holds 4 chips"


def test_torch_xlas_own_launcher_works(tmp_path):
    script = tmp_path / "launch.py"
    script.write_text(
        "import torch, torch_xla\n"
        "from accelerators import get_device\n"
        "def main(ordinal):\n"
        "    with get_device().init_process_group() as group:\n"
        "        assert (group.rank, group.ranks.launcher) == (ordinal, 'torch_xla')\n"
        "        gathered = group.all_gather(torch.tensor([group.ranks.rank], device='xla')).tolist()\n"
        "        if ordinal == 0:\n"
        "            print(gathered, flush=True)\n"
        "if __name__ == '__main__':\n"
        "    torch_xla.launch(main)\n"
    )
    assert run_on_preset(PRESET, script, {"TPU_PROCESS_BOUNDS": "1,2,1"}) == [[1, 0]]

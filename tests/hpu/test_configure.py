"""`configure`, up to the files that the vendor is given."""

import contextlib
import os
import re
import signal
import sys
from pathlib import Path
from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st

from accelerators import ArgumentError, Ranks
from accelerators_hpu import configure
from support.hpu import BF16_LIST, FP32_LIST, hpu
from support.processes import run_python

TIDY = b"addmm\nlayer_norm\n"


@pytest.fixture(autouse=True)
def own_environment():
    with mock.patch.dict(os.environ):
        yield


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    return tmp_path_factory.mktemp("lists") / "my ops.txt"


def handed_over(variable):
    return Path(os.environ[variable]).read_bytes()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"])
@pytest.mark.parametrize(
    "text",
    [
        "addmm\nlayer_norm",
        " addmm \r\n\r\n\tlayer_norm\u00a0\r\n",
        "addmm\rlayer_norm\raddmm\r\x1a",
        "# caf\u00e9, mostly\nADDMM  # fast\naten::layer_norm\n",
        '"torch.addmm","layer_norm";\n,,\n',
    ],
)
def test_files_are_tidied(file, text, encoding):
    file.write_bytes(text.encode(encoding))
    configure(bf16_ops=file)
    assert handed_over(BF16_LIST) == TIDY
    assert FP32_LIST not in os.environ
    assert file.read_bytes() == text.encode(encoding)


def test_lists_are_tidied_and_may_be_empty():
    configure(bf16_ops=[], fp32_ops=(name for name in ["addmm\r", " layer_norm"]))
    assert (handed_over(BF16_LIST), handed_over(FP32_LIST)) == (b"", TIDY)


def test_float32_ops_come_off_the_default_bfloat16_list():
    configure(fp32_ops=["exp"])
    assert BF16_LIST not in os.environ
    configure(fp32_ops=["softmax"])
    assert b"softmax" not in handed_over(BF16_LIST).split()
    assert b"linear" in handed_over(BF16_LIST).split()


@pytest.mark.parametrize(
    ("fp32_ops", "message"),
    [
        ("softmax", "file 'softmax', which cannot be read"),
        (os.sep, "cannot be read"),
        ("a\0b", "cannot be read"),
        ("/dev/zero", "over 1 MiB"),
        (os.devnull, r"names no operator.*fp32_ops=\[\]"),
        (3, "fp32_ops is 3"),
        ([len], r"fp32_ops\[0\] is .* not a string"),
        (["exp", "layer norm"], r"fp32_ops\[1\] has 'layer norm'"),
        (["MM"], "Both .* would have mm"),
    ],
)
def test_a_bad_list_changes_nothing(fp32_ops, message):
    with pytest.raises(ArgumentError, match=message):
        configure(bf16_ops=["mm"], fp32_ops=fp32_ops)
    assert not {BF16_LIST, FP32_LIST} & os.environ.keys()


def test_a_bad_line_is_named(file):
    file.write_text("mm\n\nMy fast ops\n")
    with pytest.raises(ArgumentError, match=r"Line 3 of .*my ops.txt \(bf16_ops\) has 'My fast ops'"):
        configure(bf16_ops=str(file))


def test_a_list_may_not_overlap_one_given_before():
    configure(bf16_ops=["mm"])
    with pytest.raises(ArgumentError, match="would have mm"):
        configure(fp32_ops=["mm"])


def test_once_the_bridge_is_loaded_only_a_repeat_passes(monkeypatch):
    configure(bf16_ops=["addmm", "layer_norm"])
    monkeypatch.setitem(sys.modules, "habana_frameworks.torch", None)
    configure(bf16_ops=["layer_norm", "addmm"])
    with pytest.raises(ArgumentError, match=r"too late.*before importing torch"):
        configure(bf16_ops=["mm"])
    assert handed_over(BF16_LIST) == TIDY


def test_a_file_in_the_vendors_own_variable_is_tidied_or_refused(file, monkeypatch):
    device = hpu(**{BF16_LIST: file})
    file.write_bytes(TIDY)
    assert device.import_env(Ranks()) == {}
    file.write_bytes(TIDY.replace(b"\n", b"\r\n"))
    assert Path(device.import_env(Ranks())[BF16_LIST]).read_bytes() == TIDY
    monkeypatch.setitem(sys.modules, "habana_frameworks.torch", None)
    with pytest.raises(ArgumentError, match="overlooked addmm"):
        device.import_env(Ranks())
    file.unlink()
    with pytest.raises(ArgumentError, match=f"{BF16_LIST} names the file"):
        device.import_env(Ranks())


@pytest.mark.parametrize(
    ("before", "after", "status"),
    [("pass", "os.kill(os.getpid(), 9)", -signal.SIGKILL), ("del os.memfd_create", "pass", 0)],
    ids=["killed", "without memory files"],
)
def test_children_can_read_the_list_and_no_file_is_left(tmp_path, before, after, status):
    script = f"""
        import os, subprocess, accelerators_hpu
        {before}
        accelerators_hpu.configure(bf16_ops=["mm"])
        print(os.environ["{BF16_LIST}"], flush=True)
        subprocess.run(["cat", os.environ["{BF16_LIST}"]], check=True)
        {after}
    """
    finished = run_python(script, env={"TMPDIR": tmp_path}, cwd=tmp_path)
    path, content = finished.stdout.split()
    assert (finished.returncode, content) == (status, "mm")
    assert not os.path.exists(path)
    assert not list(tmp_path.iterdir())


@given(
    st.binary()
    | st.builds(str.encode, st.text() | st.text('am_:.#, \r\n"\ufeff'), st.sampled_from(["utf-8", "utf-16", "utf-32"]))
)
def test_any_file_gives_bare_names_or_our_error(file, content):
    file.write_bytes(content)
    with contextlib.suppress(ArgumentError):
        configure(bf16_ops=file)
        assert re.fullmatch(rb"([a-z_][a-z0-9_]*\n)*", handed_over(BF16_LIST))

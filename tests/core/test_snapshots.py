import json
import os

import pytest
from hypothesis import given
from hypothesis import strategies as st

from accelerators import Host, SnapshotError, list_devices
from accelerators.host._recording import RecordingHost

pytestmark = pytest.mark.quick

SNAPSHOT = {
    "version": 1,
    "env": {"NAME": "é"},
    "packages": {"Torch_XLA": "2.9.0"},
    "files": {"/sys/pci/19/vendor": "0x1da3\n", "/dev/card1": ""},
    "links": {"/sys/class/accel0/device": "/sys/pci/19"},
    "denied": ["/dev/card1"],
    "from the future": True,
}


def test_a_snapshot_answers_as_the_machine_would():
    host = Host.from_snapshot(SNAPSHOT)
    assert (host.platform, host.machine, host.torch_build, host.initial_env) == ("linux", "x86_64", {}, {"NAME": "é"})
    assert host.package_version("torch.xla") == "2.9.0" and host.package_version("torch") is None
    assert host.read("/sys/class/accel0/device/vendor") == "0x1da3\n"
    assert host.resolve("/sys/class/accel0/device/../19") == "/sys/pci/19"
    assert host.list("/sys") == ["class", "pci"]
    assert host.exists("/dev/card1") and not host.accessible("/dev/card1") and host.read("/dev/card1") is None


@pytest.mark.parametrize("host", [Host.from_snapshot(SNAPSHOT), Host.current()], ids=["replayed", "live"])
@pytest.mark.parametrize("path", ["/no/such", "", "/nul\0", "/" + "x" * 5000])
def test_a_missing_thing_is_never_an_exception(host, path):
    assert (host.read(path), host.list(path), host.resolve(path)) == (None, [], None)
    assert not host.exists(path) and not host.accessible(path)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_files_as_shells_save_them(tmp_path, encoding, newline):
    (path := tmp_path / "my host.json").write_text(
        json.dumps(SNAPSHOT, indent=1, ensure_ascii=False) + "\n", encoding, newline=newline
    )
    assert Host.load(path).env == {"NAME": "é"}


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "empty"),
        ('{"version": 1', "not valid JSON"),
        ("[" * 100_000, "not valid JSON"),
        ("[]", "must be a JSON object"),
        ("{}", '"version" is None'),
        ('{"version": 2}', "Upgrade accelerators"),
        ('{"version": 1, "env": []}', '"env" must be an object'),
        ('{"version": 1, "files": {"dev": ""}}', "not an absolute path"),
        ('{"version": 1, "links": {"/a": "/b", "/b": "/a"}}', "loop"),
        ('{"version": 1, "links": {"/a": "/a/b"}}', "loop"),
        ('{"version": 1, "selected": null, "devices": []}', "--capture"),
        ('{"version": 1}' + " " * 2**24, "16 MiB"),
    ],
    ids=lambda text: text[:24],
)
def test_a_bad_snapshot_names_the_cause(tmp_path, content, cause):
    (path := tmp_path / "host.json").write_text(content)
    with pytest.raises(SnapshotError, match=rf"host\.json.*{cause}"):
        Host.load(path)


@pytest.mark.parametrize("version", ["1", 1.0])
def test_the_version_as_converters_write_it(version):
    assert Host.from_snapshot(SNAPSHOT | {"version": version}).env == {"NAME": "é"}


def test_a_missing_file_or_a_folder_is_a_snapshot_error(tmp_path):
    for path, cause in ((tmp_path / "none", "No such file"), (tmp_path, "directory")):
        with pytest.raises(SnapshotError, match=cause):
            Host.load(path)


PATHS = st.lists(st.sampled_from(["a", "b", "dev", "..", ".", ""]), max_size=4).map(lambda names: "/" + "/".join(names))
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5) | PATHS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(PATHS | st.text(max_size=3), inner, max_size=3),
    max_leaves=6,
)
KEYS = ["platform", "machine", "env", "initial_env", "packages", "torch_build", "files", "links", "denied"]


@given(st.dictionaries(st.sampled_from(KEYS), JSON | st.dictionaries(PATHS, PATHS), max_size=3), PATHS)
def test_any_snapshot_gives_a_host_or_a_snapshot_error(fields, path):
    try:
        host = Host.from_snapshot({"version": 1, **fields})
    except SnapshotError:
        return
    assert host.exists(path) == (host.resolve(path) is not None)
    assert all(host.exists(f"{path}/{name}") for name in host.list(path))
    assert not any((device.probe().reason or "").startswith("The probe of") for device in list_devices(host=host))


@given(content=st.binary(max_size=40))
def test_any_bytes_give_a_snapshot_error(tmp_path, content):
    (path := tmp_path / "junk").write_bytes(content)
    with pytest.raises(SnapshotError):
        Host.load(path)


def test_a_capture_replays_what_was_read_and_no_more(tmp_path, monkeypatch):
    (tmp_path / "real").mkdir()
    (tmp_path / "real" / "wanted").write_text("1")
    (tmp_path / "real" / "private").write_text("a secret")
    os.symlink("real", tmp_path / "link")
    monkeypatch.setenv("WANTED", "yes")
    monkeypatch.setenv("PRIVATE", "a secret")
    monkeypatch.setenv("HF_TOKEN", "a secret")

    def look(host):
        return host.list(f"{tmp_path}/link"), host.read(f"{tmp_path}/link/wanted"), host.env["WANTED"]

    recorder = RecordingHost(Host.current())
    seen = look(recorder)
    recorder.env.get("HF_TOKEN")
    assert look(Host.from_snapshot(recorder.snapshot())) == seen == (["private", "wanted"], "1", "yes")
    assert "a secret" not in json.dumps(recorder.snapshot())


def test_a_capture_of_a_windows_path_replays():
    recorder = RecordingHost(Host.from_snapshot({"version": 1, "files": {"/C:/Windows/nvcuda.dll": ""}}))
    assert recorder.exists("C:/Windows/nvcuda.dll")
    assert Host.from_snapshot(recorder.snapshot()).exists("C:/Windows/nvcuda.dll")

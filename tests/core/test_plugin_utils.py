"""The helpers that plugins share."""

import os
import random
from types import SimpleNamespace

import pytest

from accelerators import Host, Probe, Status, UnsupportedError
from accelerators.plugin_utils import (
    ProbeBuilder,
    pci_attribute,
    pci_devices,
    release,
    require_equal_groups,
    skipped_in_dry_run,
    temporary_environ,
    unusable,
    with_rng_replay,
)

pytestmark = pytest.mark.quick


@pytest.mark.parametrize(
    ("version", "numbers"),
    [
        ("2.10.0", (2, 10, 0)),
        ("2.9.0a0+git1234", (2, 9, 0)),
        ("2.10.0.dev20260101+cu128", (2, 10, 0)),
        ("2.9.0.2.15.32035", (2, 9, 0, 2, 15, 32035)),
        (" v1.22\r\n", (1, 22)),
        ("nightly", ()),
        (None, ()),
    ],
)
def test_a_release_is_the_leading_numbers(version, numbers):
    assert release(version) == numbers


def test_pci_devices_are_those_of_one_vendor_on_one_host():
    def host(*vendors):
        files = {f"/sys/bus/pci/devices/0000:0{bus}:00.0/vendor": f"{vendor}\n" for bus, vendor in enumerate(vendors)}
        return Host.from_snapshot({"version": 1, "files": files})

    first, second = host("0x10DE", "0x8086", "0x10de"), host("0x8086")
    assert pci_devices(first, "0x10de") == ["0000:00:00.0", "0000:02:00.0"]
    assert pci_devices(second, "0x10de") == []
    assert pci_attribute(second, "0000:00:00.0", "device") == ""


def test_a_failed_check_becomes_the_probe_and_keeps_what_was_known():
    with ProbeBuilder() as probe:
        probe.model, probe.count = "One", 4
        raise unusable(Status.no_software, "acme is missing", "Install it.")
    assert probe.result == Probe(Status.no_software, 0, "One", reason="acme is missing", remedy="Install it.")


def test_a_probe_whose_checks_pass_is_available():
    with ProbeBuilder() as probe:
        probe.stack, probe.count = "lazy", 2
    assert probe.result == Probe(Status.available, 2, stack="lazy")


def test_a_bug_in_a_check_is_not_taken_for_a_result():
    with pytest.raises(KeyError), ProbeBuilder():
        raise KeyError("model")


def test_unequal_groups_are_refused_by_their_sizes():
    require_equal_groups([[0, 2], [1, 3]], "acme")
    with pytest.raises(UnsupportedError, match="1 and 3 ranks, but acme"):
        require_equal_groups([[0], [1, 2, 3]], "acme")


def test_a_replay_repeats_the_first_draws_and_leaves_the_generator_alone():
    generator, reference = random.Random(0), random.Random(0)
    draw = with_rng_replay(lambda *, scale: scale * generator.random(), generator.getstate, generator.setstate)
    first = draw(scale=1)
    assert [first, generator.random()] == [reference.random(), reference.random()]
    assert [draw(scale=1), draw(scale=2)] == [first, 2 * first]
    with pytest.raises(TypeError):
        draw(scale=None)
    assert generator.random() == reference.random()


def test_a_temporary_environment_is_undone_even_by_an_error(monkeypatch):
    monkeypatch.setenv("ACME_CHANGED", "before")
    monkeypatch.setenv("ACME_HIDDEN", "before")
    before = dict(os.environ)
    with pytest.raises(LookupError), temporary_environ({"ACME_CHANGED": "during", "ACME_HIDDEN": None}):
        assert (os.environ["ACME_CHANGED"], os.environ.get("ACME_HIDDEN")) == ("during", None)
        os.environ["ACME_WRITTEN"] = "by the block"
        raise LookupError
    assert dict(os.environ) == before


def test_only_a_dry_run_skips_a_write_and_warns(recwarn):
    assert not skipped_in_dry_run(SimpleNamespace(dry_run=False), "last.pt") and not recwarn
    with pytest.warns(UserWarning, match="last.pt was not written"):
        assert skipped_in_dry_run(SimpleNamespace(dry_run=True), "last.pt")

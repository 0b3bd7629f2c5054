import shlex

from hypothesis import given
from hypothesis import strategies as st

from accelerators import DeviceUnavailableError
from accelerators_neuron._cores import parse_cores
from accelerators_neuron._flags import compiler_option
from support.neuron import NATIVE, ROOT, VISIBLE, XLA, neuron

PIECES = [*"0123456789,-:[] \t\n'\"\\=\u0663\u00b2", "99999999999", "--lnc", "--cache_dir", "--native-int64", "head"]
junk = st.text() | st.lists(st.sampled_from(PIECES)).map("".join)


@given(junk)
def test_any_core_list_gives_distinct_cores_or_our_error(text):
    try:
        cores = parse_cores(text)
    except DeviceUnavailableError as error:
        assert VISIBLE in error.probe.reason
    else:
        assert len(set(cores)) == len(cores)
        assert bool(cores) == bool(text.strip())


@given(st.lists(st.tuples(st.integers(0, 31), st.integers(1, 4)), unique_by=lambda span: span[0]), st.text(" \t"))
def test_a_core_list_keeps_its_order(spans, gap):
    ranges = [range(4 * chip, 4 * chip + length) for chip, length in spans]
    text = f"{gap},".join(f"{each[0]}{gap}-{each[-1]}" if len(each) > 1 else f"{gap}{each[0]}" for each in ranges)
    assert parse_cores(text) == [core for each in ranges for core in each]


@given(st.text(min_size=1).filter(lambda folder: not folder.startswith("-")), st.booleans())
def test_the_last_cache_folder_is_read_back_however_it_is_quoted(folder, attached):
    option = [f"--cache_dir={folder}"] if attached else ["--cache_dir", folder]
    flags = shlex.join(["--cache_dir=/earlier", *option, "--cache_dir_mode=x", "--model-type", "transformer"])
    assert compiler_option({"NEURON_CC_FLAGS": flags}, "--cache_dir") == folder


@given(
    st.sampled_from([VISIBLE, ROOT, "NEURON_CC_FLAGS", "NEURON_LOGICAL_NC_CONFIG", "TORCH_NEURONX_INT64_MODE"]),
    junk,
    st.sampled_from([XLA, NATIVE]),
)
def test_any_value_of_a_variable_is_accepted_or_blamed(name, text, packages):
    device = neuron("Trainium2", 1, packages=packages, **{name: text})
    probe = device.probe()
    assert probe.status == "available" or (probe.status == "broken" and name in probe.reason)
    assert "float32" in device.dtypes.reducible


@given(st.sampled_from(["", "NEURON_LOGICAL_NC_CONFIG="]), junk)
def test_any_core_size_file_is_accepted_or_blamed(start, text):
    path = "/opt/aws/neuron/logical_nc_config"
    probe = neuron("Trainium2", 1, files={path: start + text}).probe()
    assert probe.count in (4, 8) or (probe.status == "broken" and path in probe.reason)


@given(st.sampled_from(sorted(XLA)), st.text("0123456789.+abc", min_size=1))
def test_any_version_of_a_package_is_accepted_or_blamed(name, version):
    probe = neuron(chips=1, packages=XLA | {name: version}).probe()
    assert probe.status == "available" or (probe.status == "no_software" and name in probe.reason)

import contextlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.product import REPOSITORY
from vrammon.settings import ConfigError, Settings, schema, units
from vrammon.settings.schema import thresholds_for
from vrammon.values.pci import pci_address
from vrammon.values.text import GIB


@pytest.fixture
def load(folder):
    def load(text):
        (folder / "c.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
        return Settings.load(folder / "c.yaml")

    return load


def levels(thresholds):
    return {each.level: (each.above, each.available_below, each.hold_s) for each in thresholds.levels}


@pytest.mark.parametrize(
    ("parse", "forms", "value"),
    [
        (units.ratio, ["90%", "90 %", "0.9", ".9", "90", "90.0"], 0.9),
        (units.ratio, ["100%", "100"], 1.0),
        (units.size, ["2G", "2Gi", "2GiB", "2 gib", "2048MiB", "2.0g"], 2 * GIB),
        (units.size, ["2GB", "2 GB", "2gb", "2000MB"], 2 * 10**9),
        (units.size, ["0", "0GiB"], 0),
        (units.duration, ["90", "90s", "1m30s", "1m 30s", "1.5 min", "90000ms"], 90),
        (pci_address, ["0000:c5:00.0", "c5:00.0", "00000000:C5:00.0"], "0000:c5:00.0"),
        (units.listen_address, ["127.0.0.1:80", ":80", "80"], ("127.0.0.1", 80)),
        (units.listen_address, ["[::1]:80"], ("::1", 80)),
        (units.listen_address, ["off", "Off", "false"], None),
    ],
)
def test_every_form_gives_the_same_value(parse, forms, value):
    assert [parse(form) for form in forms] == [value] * len(forms)


@pytest.mark.parametrize("text", ["", "# nothing\n", "---\n", "thresholds:\neviction:\nservers:\ngpus: {}\n", "\ufeff"])
def test_an_empty_file_or_section_gives_the_defaults(load, text):
    assert load(text) == Settings()


def test_the_example_is_the_defaults_and_its_commented_entries_are_valid(load):
    text = (REPOSITORY / "config/vrammon.yaml").read_text()
    assert load(text) == Settings()
    filled = load(text.replace("\n#  - ", "\n  - "))
    assert (len(filled.servers), len(filled.models), len(filled.hooks)) == (2, 4, 3)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_bom_and_crlf_change_nothing(load, encoding):
    text = "interval: 2s\nmodels:\n  - match: é*\n"
    assert load(text.replace("\n", "\r\n").encode(encoding)) == load(text) != Settings()


def test_what_yaml_would_misread_is_read_as_typed(load):
    settings = load(
        "listen: off\ngpus:\n  0000:03:00.0: {ignore: yes}\nservers: [{kind: vllm, gpus: [03:00.0], name: no}]"
    )
    assert (settings.listen, list(settings.gpus)) == (None, ["0000:03:00.0"])
    assert (settings.servers[0].gpus, settings.servers[0].name) == (("0000:03:00.0",), "no")


def test_anchors_and_merge_keys_work(load):
    settings = load(
        "servers:\n- &base {kind: ollama, interrupt: true}\n- {<<: *base, name: two, url: 'localhost:1/v1/'}"
    )
    assert [(each.url, each.interrupt) for each in settings.servers] == [
        ("http://127.0.0.1:11434", True),
        ("http://localhost:1", True),
    ]


def test_a_relative_path_counts_from_the_files_folder(load, folder):
    assert load("state_dir: data").state_dir == folder / "data"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("critical: {for: 5s}", {"warning": (0.8, None, 1), "critical": (0.9, None, 5)}),
        ("critical: {available_below: 2G}", {"warning": (0.8, None, 1), "critical": (None, 2 * GIB, 1)}),
        ("critical: {above: 70%}", {"critical": (0.7, None, 1)}),
        ("warning: {above: 95%}", {"warning": (0.95, None, 1)}),
        ("warning: off", {"critical": (0.9, None, 1)}),
        ("emergency: {above: 85%}", {"warning": (0.8, None, 1), "emergency": (0.85, None, 0)}),
    ],
)
def test_a_level_keeps_its_neighbours_and_drops_the_defaults_that_it_overtakes(load, text, expected):
    assert levels(load(f"thresholds: {{{text}}}").thresholds) == expected


def test_a_gpus_thresholds_lie_over_the_files(load):
    settings = load(
        "thresholds: {critical: {above: 70%, for: 3s}}\ngpus: {03:00.0: {thresholds: {critical: {above: 97%}}}}"
    )
    assert levels(thresholds_for(settings, "0000:03:00.0")) == {"warning": (0.8, None, 1), "critical": (0.97, None, 3)}


BOMB = "a: &a0 [x, x, x, x, x, x, x, x, x]\n" + "".join(f"b{n}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(9))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("hooks: [{events: [ok], notify:json://host/secret}]", "hooks[0].notify: unknown key; put a space after"),
        ("hooks: [{events: [ok], notify: tgram://a/b,secret}]", "put quotes around a URL that has a comma"),
        ("intervall: 1s", "intervall: unknown key; did you mean interval?"),
        ("interval: 1s\ninterval: 2s", "line 2: interval is given twice"),
        ("gpus: {03:00.0: {}, 0000:03:00.0: {}}", "is given twice"),
        ("interval: 0", "interval: '0' is out of range; give 10ms to 5m"),
        ("interval: soon", "write it like 500ms"),
        ("interval: [1s]", "must be a single value"),
        ("interval:1s", "with a space after the colon"),
        ("thresholds: {critical: {above: 1}}", "thresholds.critical.above: '1' is ambiguous"),
        ("thresholds: {critical: {above: 101%}}", "out of range"),
        ("thresholds: {critical: {above: nan}}", "not a ratio"),
        ("thresholds: {critical: 90%}", "must be like {above: 90%}"),
        ("thresholds: {hysteresis: 3}", "with its % sign"),
        ("thresholds: {host_floor: 1024}", "needs a unit"),
        ("host_reserve: 1,5 GB", "not a size"),
        ("thresholds: {emergency: {for: 1s}}", "needs a condition"),
        ("thresholds: {warning: {above: 95}, critical: {above: 90}}", "warning.above (95%) must be lower than"),
        ("thresholds: {warning: {available_below: 1G}, critical: {available_below: 2G}}", "must be larger than"),
        ("servers: [{kind: olama}]", "servers[0].kind: 'olama' must be one of ollama,"),
        ("servers: [{kind: ollama}, {kind: ollama, url: 'http://a'}]", "give each its own `name`"),
        ("servers: [{kind: ollama, url: 'http://me:secret@a'}]", "api_key_file"),
        ("servers: [{kind: command, test: [a]}]", "servers[0].unload: is missing"),
        ("servers: {kind: ollama}", "must be a list"),
        ("hooks: [{events: [critical], command: 'rm -r x'}]", "without a shell"),
        ("hooks: [{events: [full], command: [a]}]", "must be one of ok,"),
        ("hooks: [{events: [ok], webhook: 'ftp://secret'}]", "http:// or https://"),
        ("listen: 127.0.0.1:99999", "HOST:PORT"),
        ("a: 1\nhooks: [{webhook: http://secret\n", "line 3"),
        ("eviction:\n\tsettle: 1s", "line 2: YAML does not allow a tab"),
        ("listen:\xa0off\ninterval: 1s", "line 1: it has a no-break space"),
        ("dry_run: true", "belongs under `eviction:`"),
        ("servers: [{type: ollama}]", "servers[0].type: unknown key"),
        (b"models: [{match: \xe9}]", "save it as UTF-8"),
        pytest.param("#" * 200_000, "larger than 128 KiB", id="large"),
        pytest.param("[" * 50_000, "nested more than 16 deep", id="deep"),
        pytest.param(BOMB, "check its aliases", id="bomb"),
        ("a: &a [*a]", "check its aliases"),
    ],
)
def test_a_mistake_names_the_file_the_place_and_what_would_be_right(load, folder, text, message):
    with pytest.raises(ConfigError) as error:
        load(text)
    assert str(error.value).startswith(f"{folder}/c.yaml: ")
    assert message in str(error.value) and "secret" not in str(error.value)


KEYS = st.sampled_from(
    [*schema.KEYS, "kind", "url", "critical", "above", "for", "events", "command", "match", "03:00.0"]
)
WORDS = st.sampled_from(["ollama", "command", "90%", "1s", "off", "ok", "http://a:b", "http://[", "~x/y"])
VALUES = st.recursive(
    st.none() | WORDS | st.text(max_size=6) | st.floats() | st.booleans(),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(KEYS, inner, max_size=3),
    max_leaves=6,
)


@given(st.dictionaries(KEYS, VALUES, max_size=2))
def test_any_values_give_settings_or_a_clear_error(values):
    with contextlib.suppress(ConfigError):
        assert isinstance(Settings.from_dict(values), Settings)


@given(st.binary(max_size=40) | st.text("ab:-[]{}&*!<|>?'\"\\U9 \n\t#%,", max_size=40).map(str.encode))
def test_any_bytes_give_settings_or_a_clear_error(load, data):
    with contextlib.suppress(ConfigError):
        assert isinstance(load(data), Settings)


@given(st.text("0123456789.,-e %msGiBb:[]٣", max_size=10))
def test_the_unit_parsers_give_a_value_in_range_or_a_value_error(text):
    for parse, most in ((units.size, 2**60), (units.ratio, 1), (units.margin, 0.5), (units.duration, float("inf"))):
        with contextlib.suppress(ValueError):
            assert 0 <= parse(text) <= most

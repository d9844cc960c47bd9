import os

import pytest

import vrammon
from tests.support.product import REPOSITORY
from vrammon.setup.editing import with_dry_run, with_servers

NEW = '{kind: vllm, url: "http://127.0.0.1:8000"}'
ENTRIES = [{"kind": "vllm", "url": "http://127.0.0.1:8000"}]

SHIPPED = (REPOSITORY / "config/vrammon.yaml").read_text()


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("", "servers:\n  - @\n"),
        ("# mine", "# mine\nservers:\n  - @\n"),
        ("interval: 2s # slow", "interval: 2s # slow\nservers:\n  - @\n"),
        ("  interval: 2s\n", "  interval: 2s\n  servers:\n    - @\n"),
        ("---\ninterval: 2s\n...\n", "---\ninterval: 2s\nservers:\n  - @\n...\n"),
        ("servers: # none\n#  - old\nmodels:\n", "servers: # none\n  - @\n#  - old\nmodels:\n"),
        ("servers: null # none\n", "servers: [@] # none\n"),
        ("servers: []\n", "servers: [@]\n"),
        ("servers: [{kind: ollama}, ]\n", "servers: [{kind: ollama}, @, ]\n"),
        ('{"interval": "2s"}', '{servers: [@], "interval": "2s"}'),
        ("servers:\n- kind: ollama # é\n\n# next\nmodels:\n", "servers:\n- kind: ollama # é\n- @\n\n# next\nmodels:\n"),
        (
            "servers:\n    -\n      kind: ollama\n      gate:\n",
            "servers:\n    -\n      kind: ollama\n      gate:\n    - @\n",
        ),
        (
            "servers:\n  - name: >-\n      a\n    kind: ollama",
            "servers:\n  - name: >-\n      a\n    kind: ollama\n  - @\n",
        ),
        ("\ufeffservers:\r\n  - kind: ollama\r\n", "\ufeffservers:\r\n  - kind: ollama\r\n  - @\r\n"),
        ("\ufeff# mine\n", "\ufeff# mine\nservers:\n  - @\n"),
        ("servers:\r- kind: ollama\rmodels:\r", "servers:\r- kind: ollama\r- @\rmodels:\r"),
        (
            "servers:\n- {kind: ollama, gpus: &g ['03:00.0']}\n- kind: comfyui\n  gpus: *g\n",
            "servers:\n- {kind: ollama, gpus: &g ['03:00.0']}\n- kind: comfyui\n  gpus: *g\n- @\n",
        ),
    ],
)
def test_only_the_new_entry_is_added(before, after):
    assert with_servers(before.encode(), ENTRIES).decode() == after.replace("@", NEW)


def test_run_again_it_adds_the_new_server_and_keeps_every_line_of_the_users(host, ollama_standin):
    before = SHIPPED.replace("# when:", "when:")
    host.write(before)
    assert "no longer be readable by other users" in host.setup()
    after = host.config.read_text()
    assert [line for line in after.splitlines() if ollama_standin.url not in line] == before.splitlines()
    assert vrammon.Settings.load(host.config).servers[0].url == ollama_standin.url
    assert "No new server was found" in host.setup() and host.config.read_text() == after


@pytest.mark.parametrize(("before", "after"), [(None, 0o600), (0o644, 0o600), (0o640, 0o640), (0o666, 0o600)])
def test_its_file_is_not_for_others_to_read(host, ollama_standin, before, after):
    if before:
        host.write("")
        host.config.chmod(before)
    umask = os.umask(0)
    try:
        host.setup()
    finally:
        os.umask(umask)
    assert host.config.stat().st_mode & 0o777 == after and os.listdir(host.config.parent) == ["vrammon.yaml"]


def test_a_link_stays_a_link(host, ollama_standin, folder):
    (folder / "link.yaml").symlink_to("vrammon.yaml")
    host.setup("--config", folder / "link.yaml")
    assert (folder / "link.yaml").is_symlink() and ollama_standin.url in (folder / "vrammon.yaml").read_text()


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"servrs: []", "did you mean servers?"),
        ("interval: 2s".encode("utf-16"), "not UTF-8"),
        (
            b"servers:\n"
            + b"".join(b"- {kind: vllm, name: s%d, url: 'localhost:%d'}\n" % (n, n) for n in range(1, 33)),
            "32",
        ),
    ],
    ids=["wrong", "UTF-16", "full"],
)
def test_a_file_that_cannot_take_the_server_is_left_as_it_is(host, ollama_standin, content, cause):
    host.write("")
    host.config.write_bytes(content)
    done = host.run("setup", "--yes")
    assert (done.returncode, host.config.read_bytes(), host.changes) == (2, content, []) and cause in done.stderr


def test_a_line_that_is_saved_while_it_waits_for_an_answer_is_not_lost(host, ollama_standin, monkeypatch):
    monkeypatch.setattr("click.confirm", lambda *_, **__: host.write("interval: 2s\n") or True)
    done = host.run("setup")
    assert (done.returncode, host.config.read_text()) == (1, "interval: 2s\n") and "changed meanwhile" in done.stderr


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("", "eviction:\n  @\n"),
        ("interval: 2s # slow\r\n", "interval: 2s # slow\r\neviction:\r\n  @\r\n"),
        ("eviction:\n  dry_run: false # mine\n", "eviction:\n  @ # mine\n"),
        ("eviction:\n    # mine\n    min_idle: 1s\n", "eviction:\n    # mine\n    @\n    min_idle: 1s\n"),
        ("eviction: {min_idle: 1s}\n", "eviction: {@, min_idle: 1s}\n"),
        ("eviction: # none\nmodels:\n", "eviction: {@} # none\nmodels:\n"),
        ('{"interval": "2s"}', '{eviction: {@}, "interval": "2s"}'),
    ],
)
def test_only_the_dry_run_is_set(before, after):
    assert with_dry_run(before.encode()).decode() == after.replace("@", "dry_run: true")


def test_a_dry_run_is_shown_written_and_explained(host, ollama_standin):
    said = host.setup("--dry-run")
    assert vrammon.Settings.load(host.config).eviction.dry_run
    assert "gets `dry_run: true`" in said
    assert "To end it, write `dry_run: false`" in said


@pytest.mark.parametrize(
    ("before", "options", "when"),
    [
        (None, (), "running_out"),
        (None, ("--no-gates",), "contended"),
        ("", (), "contended"),
        (SHIPPED, (), "running_out"),
    ],
    ids=["no file", "no gates", "an empty file", "the shipped example"],
)
def test_only_a_new_configuration_with_gates_evicts_when_running_out(host, ollama_standin, before, options, when):
    if before is not None:
        host.write(before)
    host.setup(*options)
    assert vrammon.Settings.load(host.config).eviction.when == when
    assert ("write `when: contended`" in host.config.read_text()) == (when == "running_out")


@pytest.mark.parametrize(
    ("text", "is_remarked"),
    [
        ("eviction: {when: running_out}\nthresholds: {critical: {above: 85%}}", True),
        ("eviction: {when: running_out}\ngpus: {'03:00.0': {thresholds: {critical: {above: 85%}}}}", True),
        ("eviction: {when: running_out}\nthresholds: {warning: {above: 70%}, emergency: {above: 99%}}", False),
        ("thresholds: {critical: {above: 85%}}", False),
    ],
)
def test_check_config_remarks_on_a_threshold_that_evicts_nothing(host, text, is_remarked):
    host.write(text)
    done = host.run("check-config")
    assert (done.returncode, "evicts nothing" in done.stderr) == (0, is_remarked)

"""Which programs `setup` offers as services, with simulated managers."""

import pytest

import vrammon
from tests.support.standins import Ollama, Vllm
from tests.support.standins.service import Managers
from vrammon.setup import units
from vrammon.values.text import GIB, MIB

USERS_SLICE = "/user.slice/user-1000.slice/user@1000.service/app.slice"
CONTAINER_ID = "c" * 64
IN_CONTAINER = f"/machine.slice/libpod-{CONTAINER_ID}.scope"


@pytest.fixture
def managers(host, folder):
    with Managers(folder) as managers:
        yield managers


def running(managers, name, program="systemctl", main_pid=10):
    service = managers.add(name, program)
    service.load_s = 0
    service.main_pid = main_pid
    service.start()
    if program != "systemctl":
        (managers.folder / program / CONTAINER_ID[:12]).symlink_to(name)
    return service


def add_llama(host, service, slice_=USERS_SLICE, **more):
    host.add(10, "llama-server", service.port, "-m", "one.gguf", cgroup=f"{slice_}/{service.name}", **more)


def configured(host):
    return vrammon.Settings.load(host.config).servers


def test_a_bare_yes_adds_no_service_and_says_how_to(host, managers):
    add_llama(host, running(managers, "llama.service"))
    assert "vrammon setup --service llama.service" in host.setup()
    assert configured(host) == ()


@pytest.mark.parametrize(("typed", "count"), [("y\n\n", 1), ("\n\n", 0)])
def test_it_asks_about_each_and_the_default_is_no(host, managers, typed, count):
    add_llama(host, running(managers, "llama.service"))
    done = host.run("setup", typed=typed)
    assert "May vrammon stop llama.service" in done.stdout
    assert (done.returncode, len(configured(host))) == (0, count)


def test_a_named_one_is_added_once_with_a_gate_and_is_left_running(host, managers):
    llama = running(managers, "llama.service")
    add_llama(host, llama)
    assert "Point all of llama's clients at" in host.setup("--service", "llama")
    assert "No new server was found" in host.setup("--service", "llama")
    (server,) = configured(host)
    assert (server.kind, server.unit, server.url, server.health) == ("service", "llama.service", llama.url, "/health")
    assert server.gates
    assert llama.is_running
    assert host.run("doctor").returncode == 0


def test_a_name_that_was_not_found_changes_nothing(host, managers):
    done = host.run("setup", "--yes", "--service", "sshd")
    assert (done.returncode, host.config.exists()) == (2, False)
    assert "no service called sshd was found" in done.stderr


@pytest.mark.parametrize(("main", "is_offered"), [("bash", True), ("start.sh", True), ("cron", False), ("tmux", False)])
def test_a_unit_is_offered_only_if_its_main_process_is_a_wrapper(host, managers, main, is_offered):
    service = running(managers, "some.service", main_pid=5)
    host.add(5, main)
    host.add(6, "sh", parent=5)
    add_llama(host, service, parent=6)
    assert ("--service some.service" in host.setup()) == is_offered


@pytest.mark.parametrize("name", ["session-2.scope", "user@1000.service"])
def test_a_users_session_is_never_offered(host, managers, name):
    add_llama(host, running(managers, name), "/user.slice")
    assert "it has no systemd unit or container of its own" in host.setup()


def test_a_user_is_sent_to_sudo_for_a_unit_of_the_system(host, managers):
    add_llama(host, running(managers, "llama.service"), "/system.slice")
    assert "`sudo vrammon setup` can add it" in host.setup()


def test_a_vllm_without_sleep_mode_becomes_a_service_only_if_the_user_agrees(host, managers, standins):
    vllm = standins.start(Vllm)
    vllm.load("model", 1)
    vllm.dev_mode = False
    running(managers, "vllm.service")
    host.add(10, "python3", vllm.port, "-m", "vllm.entrypoints.openai.api_server", cgroup=f"{USERS_SLICE}/vllm.service")
    assert [entry["kind"] for entry in host.proposed()] == ["vllm"]
    assert [entry["kind"] for entry in host.proposed("--service", "vllm")] == ["service"]


@pytest.mark.parametrize(("held", "is_offered"), [(2 * GIB, True), (100 * MIB, False)])
def test_any_other_program_is_offered_if_it_holds_gpu_memory(host, managers, card, held, is_offered):
    whisper = running(managers, "whisper.service")
    host.add(10, "python3", whisper.port, held={card.id: (held, 0)}, cgroup=f"{USERS_SLICE}/whisper.service")
    assert ("--service whisper.service" in host.setup()) == is_offered
    assert bool(whisper.requests) == is_offered


@pytest.mark.parametrize("program", ["docker", "podman"])
def test_a_container_is_added_once_by_its_name_and_published_port(host, managers, card, program):
    kokoro = running(managers, "kokoro", program)
    host.add(10, "python3", held={card.id: (2 * GIB, 0)}, cgroup=IN_CONTAINER)
    host.setup("--service", "kokoro")
    assert "No new server was found" in host.setup()
    assert [(server.container, server.url) for server in configured(host)] == [("kokoro", kokoro.url)]


def test_a_container_that_a_stop_would_delete_is_left_out(host, managers, card):
    running(managers, "kokoro", "docker").removes_itself = True
    host.add(10, "python3", held={card.id: (2 * GIB, 0)}, cgroup=IN_CONTAINER)
    said = host.setup()
    assert "made with --rm" in said
    assert "--service" not in said


class TestPermission:
    @pytest.fixture(autouse=True)
    def as_root(self, host, managers, monkeypatch):
        host.act_as(0)
        monkeypatch.setattr(units, "HIDDEN_FROM_THE_SERVICE", ())
        monkeypatch.setattr(units, "why_root_may_not_run_it", lambda: None)  # The clone may lie anywhere.
        host.config = host.folder / "system/etc/vrammon/vrammon.yaml"
        self.rule = host.folder / "system/etc/polkit-1/rules.d/50-vrammon-services.rules"
        self.units = host.folder / "system/etc/systemd/system"

    def test_it_is_shown_whole_and_written_only_after_a_yes(self, host, managers):
        add_llama(host, running(managers, "llama.service"), "/system.slice")
        shown = host.run("setup", typed="y\nn\n").stdout
        assert not self.rule.exists()
        host.setup("--service", "llama")
        assert '"stop llama.service"' in self.rule.read_text()
        assert all(line.strip() in shown for line in self.rule.read_text().splitlines())

    def test_it_follows_the_configuration_and_skips_what_does_not_exist(self, host, managers):
        managers.add("kokoro", "podman")
        entries = (
            "{kind: service, container: kokoro, url: '127.0.0.1:1'}, {kind: service, unit: absent, url: '127.0.0.1:2'}"
        )
        host.write(f"servers: [{entries}]")
        assert "absent has no permission: systemd has no unit absent.service" in host.setup()
        assert "absent" not in self.rule.read_text()
        stop_unit = (self.units / "vrammon-container-stop-kokoro.service").read_text()
        assert f"ExecStart={host.folder}/bin/podman stop -- kokoro\n" in stop_unit

        host.write("")
        assert "will be removed" in host.setup()
        assert not self.rule.exists()
        assert [path.name for path in self.units.iterdir()] == ["vrammon.service"]


def test_a_container_is_told_to_publish_its_own_port_at_the_gates_old_one(host, managers, card):
    kokoro = running(managers, "kokoro", "docker")
    host.add(10, "python3", held={card.id: (2 * GIB, 0)}, cgroup=IN_CONTAINER)
    said = host.setup("--service", "kokoro")
    (server,) = configured(host)
    assert f'`ports: ["127.0.0.1:{server.gates[0][1]}:80"]`' in said
    assert f'the gate must read "0.0.0.0:{kokoro.port}"' in said
    assert f"http://host.docker.internal:{kokoro.port}" in said


def test_an_ollama_in_a_container_that_cannot_be_inspected_gets_advice_on_ports_too(host, managers, standins):
    ollama = standins.start(Ollama)
    host.add(10, "ollama", None, "serve", uid=0, cgroup=IN_CONTAINER)
    host.listen(ollama.port, 0)
    said = host.setup()
    (server,) = configured(host)
    assert f'`ports: ["127.0.0.1:{server.gates[0][1]}:PORT_INSIDE"]`' in said
    assert f'add "172.17.0.1:{ollama.port}"' in said
    assert "OLLAMA_HOST" not in said

import socket

import pytest
import yaml

import vrammon
from tests.support.standins import ComfyUi, Lemonade, LlamaCpp, LlamaSwap, LmStudio, LocalAi, Ollama, Vllm, Webhook
from tests.support.waiting import free_port

CONTAINER = f"/system.slice/docker-{'a' * 64}.scope"
PROGRAMS = {
    Ollama: ("ollama", "serve"),
    LlamaCpp: ("llama-server",),
    Lemonade: ("lemond",),
    Vllm: ("python3", "/opt/bin/vllm", "serve"),
    ComfyUi: ("python3", "/opt/ComfyUI/main.py"),
    LlamaSwap: ("llama-swap",),
    LmStudio: ("llmster",),
}


def urls(entries):
    return [entry["url"] for entry in entries]


def gate_ports(entries):
    return [int(entry["gate"].removeprefix("127.0.0.1:")) for entry in entries]


@pytest.fixture
def every_kind(host, standins):
    servers = [standins.start(kind) for kind in PROGRAMS]
    for pid, (server, (name, *arguments)) in enumerate(zip(servers, PROGRAMS.values(), strict=True), 10):
        server.load("model", 1)
        host.add(pid, name, server.port, *arguments)
    return servers


def test_every_kind_is_found_at_its_own_port_and_nothing_else_is_contacted_or_loaded(host, every_kind, standins):
    bystander = standins.start(Ollama)
    host.add(50, "node", bystander.port)
    entries = host.proposed()
    assert [{key: entry[key] for key in ("kind", "url")} for entry in entries] == [each.entry() for each in every_kind]
    assert {request.method for server in every_kind for request in server.requests} == {"GET"}
    assert bystander.requests == [] and not any(server.unloaded for server in every_kind)
    assert len(set(gate_ports(entries))) == len(PROGRAMS) and max(gate_ports(entries)) < 32768
    assert not any("gate" in entry for entry in host.proposed("--no-gates"))


def test_a_gate_avoids_ports_that_are_taken_or_configured(host, ollama_standin, own_network):
    host.write('listen: 11436\nservers: [{kind: comfyui, url: "127.0.0.1:11437", gate: 11438}]\n')
    with socket.create_server(("0.0.0.0", 11435)):
        assert host.proposed()[1]["gate"] == "127.0.0.1:11439"


def test_a_second_server_of_a_kind_gets_a_name_of_its_own(host, ollama_standin, standins):
    second = standins.start(Ollama)
    host.add(11, "ollama", second.port, "serve")
    host.add(12, "ollama", free_port(), "runner", "--model", "blob", parent=11)
    host.add(13, "ollama", None, "run", "qwen3")
    assert [entry.get("name") for entry in host.proposed()] == [None, f"ollama-{second.port}"]


def test_a_wrapper_is_found_at_the_port_of_its_child(host, standins):
    server = standins.start(Lemonade)
    host.add(10, "lemonade-server")
    host.add(11, "lemonade-router", server.port, parent=10)
    assert urls(host.proposed()) == [server.url]


@pytest.mark.usefixtures("own_network")
class TestGuessing:
    @pytest.fixture
    def at_the_usual_port(self, standins, monkeypatch):
        bind = socket.socket.bind
        with monkeypatch.context() as patch:
            patch.setattr(socket.socket, "bind", lambda self, address: bind(self, (address[0], 11434)))
            return standins.start(Ollama)

    def test_a_hidden_server_is_looked_for_at_its_users_listeners_first(self, host, standins, at_the_usual_port):
        server, runner, of_another_user = (standins.start(kind) for kind in (Ollama, Webhook, Ollama))
        host.add(10, "ollama", server.port, "serve", uid=999, hidden=True)
        host.listen(runner.port, 999)
        host.listen(of_another_user.port)
        assert urls(host.proposed()) == [server.url]
        assert of_another_user.requests == at_the_usual_port.requests == []

    @pytest.mark.parametrize("cgroup", ["/system.slice/ollama.service", CONTAINER])
    def test_and_then_at_the_usual_port(self, host, standins, at_the_usual_port, cgroup):
        locked = standins.start(Ollama)
        locked.key = "anything may answer 401"
        host.add(10, "ollama", None, "serve", uid=0, hidden=True, cgroup=cgroup)
        host.listen(locked.port, 0)
        assert host.proposed("--no-gates") == [at_the_usual_port.entry()]
        assert at_the_usual_port.url in host.run("doctor").stdout

    def test_two_containers_are_each_found_once_even_in_two_runs(self, host, standins):
        servers = [standins.start(Ollama) for _ in range(2)]
        for pid, server in enumerate(servers, 10):
            host.add(pid, "ollama", None, "serve", uid=0, cgroup=CONTAINER)
            host.listen(server.port, 0)
            host.setup()
        assert urls(host.proposed()) == [server.url for server in servers]

    @pytest.mark.parametrize(("imitation", "name"), [(Lemonade, "Lemonade"), (LocalAi, "LocalAI")])
    def test_a_server_that_imitates_ollama_is_not_taken_for_it(self, host, standins, imitation, name):
        host.add(10, "ollama", standins.start(imitation).port, "serve", uid=999, hidden=True)
        done = host.run("setup", "--print")
        assert "kind:" not in done.stdout and f"this is {name}, which imitates Ollama" in done.stderr

    def test_a_guess_does_not_get_the_port_of_another_server(self, host, ollama_standin):
        host.add(5, "llmster", hidden=True)
        assert [entry["kind"] for entry in host.proposed()] == ["ollama"]
        assert "/api/v1/models" not in ollama_standin.paths()

    def test_one_that_can_be_seen_to_listen_nowhere_costs_its_users_other_programs_no_request(self, host, standins):
        bystander = standins.start(LmStudio)
        host.add(10, "lm-studio")
        host.add(11, "node", bystander.port)
        said = host.run("setup", "--print").stderr
        assert "Left out lmstudio (pid 10) at http://127.0.0.1:1234: cannot connect" in said and not bystander.requests

    def test_the_same_port_on_another_machine_is_another_server(self, host, ollama_standin):
        host.write(f'servers: [{{kind: ollama, url: "http://192.0.2.1:{ollama_standin.port}"}}]')
        assert urls(host.proposed())[1:] == [ollama_standin.url]


def test_with_nothing_found_it_says_what_to_do_and_still_watches(host):
    said = host.setup()
    assert "Start yours, and run `vrammon setup` again" in said and "llama.cpp" in said and "vrammon is running" in said
    assert vrammon.Settings.load(host.config) == vrammon.Settings()


def test_a_server_that_needs_a_key_gets_a_file_for_it_which_doctor_misses_until_it_is_there(host, standins):
    server, file = standins.start(LlamaCpp), host.config.with_name("llama.cpp.key")
    server.key = "s3cret"
    host.add(10, "llama-server", server.port, "--api-key", server.key)
    said = host.setup()
    assert "needs its API key" in said and str(file) in said and server.key not in said + host.config.read_text()
    (finding,) = yaml.safe_load(host.run("doctor", "--json").stdout)["findings"]
    assert f"{file}, is missing" in finding["problem"]
    file.write_text(f"{server.key}\n")
    assert host.run("doctor").returncode == 0


def test_a_server_whose_models_cannot_go_is_named_with_the_remedy(host, standins):
    vllm = standins.start(Vllm)
    vllm.load("model", 1)
    vllm.dev_mode = False
    host.add(10, "vllm", vllm.port)
    host.add(11, "llama-server", free_port(), "-m", "one.gguf")
    said = host.setup()
    assert "--enable-sleep-mode" in said and "Left out llama.cpp (pid 11)" in said and "only if it is stopped" in said


class TestDoctor:
    def to_paste(self, host):
        lines = host.run("doctor").stdout.partition("Needs attention: servers\n")[2].splitlines(keepends=True)
        return "".join(line for line in lines if line.startswith(("servers:", "  - ")))

    def test_its_suggestion_pastes_and_is_what_setup_would_write(self, host, every_kind, own_network):
        pasted = self.to_paste(host)
        assert not any(server.requests for server in every_kind)
        assert yaml.safe_load(pasted)["servers"] == host.proposed()
        host.write(f"interval: 2s\n{pasted}")
        assert len(vrammon.Settings.load(host.config).servers) == len(PROGRAMS) and self.to_paste(host) == ""

    def test_it_pastes_below_the_servers_that_are_there(self, host, ollama_standin, standins):
        host.setup()
        host.add(11, "ollama", standins.start(Ollama).port, "serve")
        host.write(host.config.read_text() + self.to_paste(host))
        assert len(vrammon.Settings.load(host.config).servers) == 2

    def test_a_server_that_is_listed_under_the_wrong_kind_is_not_suggested_twice(self, host, standins):
        server = standins.start(Lemonade)
        host.add(10, "lemond", server.port)
        host.write(yaml.safe_dump({"servers": [server.entry(kind="ollama")]}))
        assert "kind: lemonade" in " ".join(host.run("doctor").stdout.split()) and self.to_paste(host) == ""


def test_the_steps_for_a_server_that_listens_everywhere_keep_its_clients(host, ollama_standin):
    host._listeners.clear()
    host.listen(ollama_standin.port, host="00000000")
    said = host.setup()
    assert f'the gate must read "0.0.0.0:{ollama_standin.port}"' in said and "OLLAMA_HOST=0.0.0.0:" in said


def test_a_server_that_is_configured_without_a_gate_is_offered_the_line(host, ollama_standin):
    host.write(yaml.safe_dump({"servers": [ollama_standin.entry()]}))
    assert 'add `gate: "127.0.0.1:' in host.setup() and "add `gate" not in host.setup("--no-gates")

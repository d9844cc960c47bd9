import pytest

from vrammon.settings import ConfigError, Settings

SERVICE = {"kind": "service", "url": "127.0.0.1:18880"}
COMMAND = {"kind": "command", "test": "true", "unload": "true"}


def read(entry):
    return Settings.from_dict({"servers": [entry]}).servers[0]


def test_the_defaults():
    server = read(SERVICE | {"unit": "whisper"})
    assert (server.name, server.unit) == ("whisper", "whisper.service")
    assert (server.health, server.passive, server.timeout_s) == (None, ("/v1/models",), 300)


def test_names_and_paths_as_people_type_them():
    server = read(SERVICE | {"container": " /kokoro-1 ", "health": "health", "passive": "/v1/audio/voices"})
    assert (server.container, server.health, server.passive) == ("kokoro-1", "/health", ("/v1/audio/voices",))


def test_an_empty_list_turns_the_default_passive_path_off():
    assert read(SERVICE | {"unit": "a", "passive": []}).passive == ()


@pytest.mark.parametrize("unit", ["llama@qwen3-8b.service", r"my\x2dmodel.service", "llama.cpp.service"])
def test_an_instance_an_escape_and_a_dot_are_names(unit):
    assert read(SERVICE | {"unit": unit}).unit == unit


@pytest.mark.parametrize("key", ["unit", "container"])
@pytest.mark.parametrize(
    "name", ["--all", "-H", "a b", "a*", "a?", "[ab]", "../a", "a\nb", 'a"', "%n", "$A", "a;b", "é"]
)
def test_a_name_is_never_an_option_a_pattern_a_path_or_a_command(key, name):
    with pytest.raises(ConfigError, match=f"{key}: must be the exact name"):
        read(SERVICE | {key: name})


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        (SERVICE, "needs either `unit"),
        (SERVICE | {"unit": "a", "container": "a"}, "and not both"),
        (SERVICE | {"unit": "reboot.target"}, "is not a service"),
        (SERVICE | {"unit": "llama@.service"}, "is a template"),
        (SERVICE | {"unit": "user@1000"}, "may not be stopped"),
        (SERVICE | {"unit": "vrammon"}, "may not be stopped"),
        (SERVICE | {"unit": "a", "url": None}, "url: is missing"),
        (SERVICE | {"unit": "a", "health": "http://127.0.0.1/health"}, "health: must be one exact path"),
        (SERVICE | {"unit": "a", "passive": ["/v1/*"]}, "passive: must be one exact path"),
        (SERVICE | {"unit": "a", "health": "off"}, "health: 'off' is no path"),
        (SERVICE | {"unit": "a", "passive": "none"}, "passive: 'none' is no path"),
        (SERVICE | {"unit": "a", "passive": "/v1/models,/props"}, "passive: .*in brackets"),
        (SERVICE | {"unit": "a", "passive": ["/a"] * 33}, "the most is 32"),
        (SERVICE | {"unit": "a", "test": "true"}, "test: unknown key"),
        (COMMAND | {"gate": "8880"}, "url: is missing"),
        (COMMAND | {"container": "a"}, "container: unknown key"),
        ({"kind": "ollama", "health": "/"}, "health: unknown key"),
    ],
)
def test_a_wrong_entry_says_what_is_right(entry, message):
    with pytest.raises(ConfigError, match=message):
        read(entry)


def test_a_command_without_a_url_keeps_its_defaults():
    server = read(COMMAND)
    assert (server.url, server.passive, server.timeout_s) == ("", (), 60)


@pytest.mark.parametrize("key", ["unit", "container"])
def test_one_unit_or_container_is_not_two_services(key):
    servers = [SERVICE | {key: "speech", "name": name, "url": f"127.0.0.1:{port}"} for port, name in enumerate("ab", 1)]
    with pytest.raises(ConfigError, match="a stop would end both"):
        Settings.from_dict({"servers": servers})

"""A service's gate, with simulated managers."""

import gzip
import os

import pytest

from tests.support.standins import Ollama
from tests.support.standins.service import Managers
from tests.support.waiting import soon
from vrammon.cli.top_view import frame
from vrammon.control.messages import Done
from vrammon.gate import passive_replies
from vrammon.monitor import loader
from vrammon.policy.demands import restore

SPEECH = "/v1/audio/speech"
MODELS = "/v1/models"


@pytest.fixture
def managers(folder, monkeypatch):
    monkeypatch.setattr(os, "geteuid", lambda: 54321)  # A user's daemon looks for that user's units.
    with Managers(folder) as managers:
        yield managers


@pytest.fixture
def tts(managers, card):
    return managers.add("tts.service", card=card, gib=14)


@pytest.fixture
def ollama(standins, card):
    server = standins.start(Ollama, card)
    server.offered["chat"] = 14
    return server


def gated(service, **more):
    return service.entry(gate="127.0.0.1:0", **more)


async def get(rig, service, path, method="GET", **headers):
    async with rig.session.request(method, rig.gate(service) + path, headers=headers) as reply:
        return reply.status, await reply.read()


async def load(rig, name):
    return await loader.load_by_name(rig.daemon.watcher, name, print)


def lifecycle(rig, service):
    return rig.daemon.watcher.connections.by_address[service.url].adapter.lifecycle


async def start_by_hand(rig, service):
    service.start()
    await soon(lambda: lifecycle(rig, service).phase == "ready")


async def stop_by_hand(rig, service):
    service.stop()
    await soon(lambda: lifecycle(rig, service).phase == "stopped")


async def test_one_that_has_never_run_is_shown_as_stopped(managers, rig, tts):
    await rig.start(gated(tts, name="tts"))
    overview = Done(status=rig.daemon.status())
    assert "tts  not running until a request at its gate starts it" in frame(overview, "", 80, 24, True).plain
    assert [(model.model, model.state) for model in await rig.daemon.watcher.known_models()] == [("tts", "stopped")]
    assert await rig.ask(tts, {}, SPEECH) == 200
    await soon(lambda: not any(model.state == "stopped" for model in rig.daemon.status().unplaced))


async def test_it_takes_turns_with_another_server(managers, rig, tts, ollama):
    ollama.load("chat", 14)
    await rig.start(gated(tts), ollama)
    assert await rig.ask(tts, {}, SPEECH) == 200
    assert ollama.unloaded == ["chat"]

    assert await rig.ask(ollama, "chat") == 200
    assert not tts.is_running
    assert await rig.ask(tts, {}, SPEECH) == 200
    assert tts.starts == 2


@pytest.mark.parametrize("gib_until_used", [0, 1])
async def test_one_that_takes_its_memory_with_its_first_work_gets_room_then(managers, rig, tts, ollama, gib_until_used):
    tts.gib_until_used = gib_until_used
    await rig.start(gated(tts), ollama, eviction={"turn": 0})
    assert await rig.ask(tts, {}, SPEECH) == 200
    await soon(lambda: len(rig.daemon.watcher.store.loads) == 1)
    await stop_by_hand(rig, tts)
    await soon(lambda: not rig.gpu.models)

    assert (await get(rig, tts, "/favicon.ico"))[0] == 200
    await soon(lambda: len(rig.daemon.watcher.store.loads) == 2)
    assert await rig.ask(ollama, "chat") == 200
    assert tts.is_running

    assert await rig.ask(tts, {}, SPEECH) == 200
    assert (ollama.unloaded, tts.starts) == (["chat"], 2)
    await soon(lambda: len(rig.daemon.watcher.store.loads) == 4)
    assert "cpu" not in [event.outcome for event in rig.daemon.watcher.store.loads]


async def test_a_request_that_finds_it_just_ended_makes_room_and_starts_it_again(managers, rig, tts, ollama):
    await rig.start(gated(tts), ollama, eviction={"turn": 0})
    assert await rig.ask(tts, {}, SPEECH) == 200
    await soon(lambda: len(rig.daemon.watcher.store.loads) == 1)
    # The event loop does not run between these steps, so the daemon has seen neither when the request comes.
    tts.stop()
    ollama.load("chat", 14)
    assert await rig.ask(tts, {}, SPEECH) == 200
    assert (tts.starts, ollama.unloaded) == (2, ["chat"])


async def test_a_size_that_was_learnt_before_its_first_work_is_corrected_by_that_work(managers, rig, tts, ollama):
    tts.gib_until_used = 1
    await rig.start(gated(tts), ollama, eviction={"turn": 0})
    assert (await load(rig, "tts")).refusal == ()
    await soon(lambda: len(rig.daemon.watcher.store.loads) == 1)
    assert await rig.ask(tts, {}, SPEECH) == 200
    assert await rig.ask(ollama, "chat") == 200
    assert not tts.is_running

    assert await rig.ask(tts, {}, SPEECH) == 200
    assert ollama.unloaded == ["chat"]


async def test_a_failed_start_gives_503_with_the_remedy(managers, rig, tts):
    tts.behaviour = "crash"
    await rig.start(gated(tts))
    status, body = await get(rig, tts, SPEECH)
    assert status == 503
    assert b"journalctl --user -u tts.service" in body


async def test_a_failed_start_is_shown_and_once_it_is_mended_room_is_made_again(managers, rig, tts, ollama):
    tts.behaviour = "crash"
    await rig.start(gated(tts), ollama, eviction={"turn": 0})
    assert await rig.ask(tts, {}, SPEECH) == 503
    await soon(lambda: rig.daemon.status().servers[0].failed_loads == ("tts",))

    tts.behaviour = "fine"
    assert await rig.ask(ollama, "chat") == 200
    assert (await load(rig, "tts")).refusal == ()
    assert ollama.unloaded == ["chat"]


async def test_a_request_during_the_pause_after_a_failed_start_is_told_how_long_it_is(managers, rig, tts, monkeypatch):
    monkeypatch.setattr(restore, "REQUEST_RETRY_S", 300)
    tts.behaviour = "crash"
    await rig.start(gated(tts))
    await get(rig, tts, SPEECH)
    await soon(lambda: not rig.gpu.models)
    status, body = await get(rig, tts, SPEECH)
    assert (status, tts.starts) == (503, 1)
    assert b"A request can start it again in " in body


async def test_nothing_is_evicted_for_a_missing_unit_and_one_that_appears_is_used_at_once(managers, rig, tts, ollama):
    ollama.load("chat", 14)
    own_folder = managers.folder / "systemctl/tts.service"
    own_folder.rename(managers.folder / "hidden")
    await rig.start(gated(tts), ollama)
    for path in (SPEECH, "/health"):
        status, body = await get(rig, tts, path)
        assert (status, b"systemd has no unit tts.service" in body) == (503, True)
    assert "systemd has no unit tts.service" in (await load(rig, "tts")).refusal[0]
    assert ollama.unloaded == []

    (managers.folder / "hidden").rename(own_folder)
    assert await rig.ask(tts, {}, SPEECH) == 200


async def test_polls_do_not_start_it(managers, rig, tts):
    await rig.start(gated(tts))
    assert (await get(rig, tts, "/health"))[0] == 200
    assert await get(rig, tts, "/health", "HEAD") == (200, b"")
    status, body = await get(rig, tts, MODELS)
    assert (status, b"vrammon load tts" in body) == (503, True)
    assert tts.starts == 0


async def test_polls_do_not_keep_it_from_its_ttl_and_every_one_is_answered(managers, rig, tts):
    await rig.start(gated(tts), models=[{"match": "tts", "ttl": "500ms"}])
    assert await rig.ask(tts, {}, SPEECH) == 200
    statuses = set()
    while tts.is_running:
        statuses |= {(await get(rig, tts, path))[0] for path in ("/health", MODELS)}
    assert statuses == {200}
    assert await get(rig, tts, MODELS) == (200, MODELS.encode())
    assert tts.starts == 1


async def test_it_fetches_the_passive_paths_itself_and_keeps_them_over_a_reload(managers, rig, tts):
    await rig.start(gated(tts))
    await start_by_hand(rig, tts)
    await soon(lambda: rig.daemon._gates._services._replies[tts.url]._replies)
    await stop_by_hand(rig, tts)
    rig.configure(gated(tts, timeout="1m"))
    await rig.daemon.reload()
    assert await get(rig, tts, MODELS) == (200, MODELS.encode())


async def test_a_kept_reply_goes_only_to_the_same_query_and_credentials(managers, rig, tts):
    await rig.start(gated(tts))
    await start_by_hand(rig, tts)
    target = f"{MODELS}?page=1"
    credentials = {"Authorization": "Bearer a", "Cookie": "session=a", "X-Password": "a"}
    await get(rig, tts, target, **credentials)
    await stop_by_hand(rig, tts)

    assert await get(rig, tts, target, **credentials, **{"User-Agent": "other"}) == (200, target.encode())
    assert (await get(rig, tts, f"{MODELS}?page=2", **credentials))[0] == 503
    for name in credentials:
        assert (await get(rig, tts, target, **credentials | {name: "b"}))[0] == 503


async def test_only_small_successful_replies_without_cookies_are_kept(managers, rig, tts):
    large = b"a" * (passive_replies.MAX_REPLY_BYTES + 1)
    tts.replies = {
        "/cookie": (200, {"Set-Cookie": "a=b"}, b"a"),
        "/large": (200, {}, large),
        "/missing": (404, {}, b"a"),
        "/zipped": (200, {"Content-Encoding": "gzip"}, gzip.compress(b"a")),
    }
    await rig.start(gated(tts, passive=list(tts.replies)))
    await start_by_hand(rig, tts)
    for path, (status, _, body) in tts.replies.items():
        assert await get(rig, tts, path) == (status, body)
    await stop_by_hand(rig, tts)

    statuses = {path: (await get(rig, tts, path))[0] for path in tts.replies}
    assert statuses == {"/cookie": 503, "/large": 503, "/missing": 503, "/zipped": 200}
    assert (await get(rig, tts, "/zipped", **{"Accept-Encoding": "identity"}))[0] == 503


async def test_the_oldest_replies_give_way_to_the_limit(managers, rig, tts):
    tts.replies[MODELS] = 200, {}, b"a" * passive_replies.MAX_REPLY_BYTES
    await rig.start(gated(tts))
    await start_by_hand(rig, tts)
    targets = [f"{MODELS}?{number}" for number in range(5)]
    for target in targets:
        await get(rig, tts, target)
    await stop_by_hand(rig, tts)
    assert (await get(rig, tts, targets[0]))[0] == 503
    assert (await get(rig, tts, targets[-1]))[0] == 200


async def test_another_sites_page_starts_and_evicts_nothing(managers, rig, tts, ollama):
    ollama.load("chat", 14)
    await rig.start(gated(tts), ollama)
    marks = [{"Sec-Fetch-Site": "cross-site"}, {"Origin": "http://other.example"}, {"Origin": "null"}]
    assert [await rig.ask(tts, {}, SPEECH, headers=mark) for mark in marks] == [403] * len(marks)
    assert (tts.starts, ollama.unloaded) == (0, [])

    assert await rig.ask(tts, {}, SPEECH, headers={"Origin": "http://localhost:3000"}) == 200
    assert await rig.ask(tts, {}, SPEECH, headers=marks[0]) == 200


@pytest.mark.parametrize("with_key", [{"Authorization": "bearer s3cret"}, {"X-Api-Key": "s3cret"}])
async def test_with_a_key_file_only_that_key_starts_it(managers, rig, tts, folder, with_key):
    (folder / "key").write_text("s3cret\n")
    await rig.start(gated(tts, api_key_file=str(folder / "key")))
    for headers in ({}, {"Authorization": "Bearer wrong"}):
        assert await rig.ask(tts, {}, SPEECH, headers=headers) == 401
    assert tts.starts == 0
    assert await rig.ask(tts, {}, SPEECH, headers=with_key) == 200


async def test_a_websocket_on_a_passive_path_does_not_start_it(managers, rig, tts):
    await rig.start(gated(tts, passive=["/ws"]))
    status, body = await get(rig, tts, "/ws", Upgrade="websocket", Connection="Upgrade")
    assert (status, b"does not start it" in body, lifecycle(rig, tts).phase) == (503, True, "stopped")

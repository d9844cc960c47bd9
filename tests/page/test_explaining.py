"""The page says why a request was slow, what became of each load, and what needs a look."""

from msgspec import structs

from tests.page.looking import at_both_sizes, fits_sideways, is_on_screen, styles, texts
from tests.page.staging import OLLAMA, address, ago, answer, event, gpu, load, receipt
from vrammon.values.reports import Loading, ServerState, Verdict, Waiter
from vrammon.values.text import GIB

GATED = structs.replace(OLLAMA, gate="http://127.0.0.1:11435")
TTS = ServerState(name="tts", kind="service", up=True, gate="http://127.0.0.1:8880")
WAITER = Waiter(
    who="chat", bytes=14 * GIB, since=ago(30), reason="Waiting for coder", server="ollama", until=ago(-210), priority=5
)


def down(name):
    return ServerState(name=name, kind="vllm", up=False, cause="Connection refused")


def test_a_short_receipt_does_not_look_like_a_success(stage):
    receipts = [receipt("freed", 10, "a sliver", short=True), receipt("freed", 20, "all of it")]
    page = stage.show(answer(gpu(), events=receipts))

    assert texts(page, ".event b") == ["short", "unloaded"]
    for name in ("d", "stroke"):
        short, whole = styles(page, ".event .shape", name)
        assert short != whole
    assert "short" in texts(page, ".legend span")


def test_outages_and_restarts_fold_no_receipt_away(stage):
    events = [receipt("freed", 200, "Unloaded old"), receipt("freed", 100, "Unloaded new")]
    for age in range(50, 0, -10):
        events.append(event("server_down", age, "is down", server="ollama"))
        events.append(event("server_up", age - 1, "answers again", server="ollama"))
        events.append(event("daemon_started", age + 1, "started"))
        events.append(event("warning", age + 2, "flap", level="warning"))
    page = stage.show(answer(gpu(), events=events))

    shown = ["answers again", "is down", "started", "flap", "flap", "Unloaded new", "Unloaded old"]
    assert texts(page, ".event .message") == shown


@at_both_sizes
def test_a_waiting_request_names_its_gate_its_priority_and_the_end_of_its_wait(stage):
    page = stage.show(answer(gpu(waiting=(WAITER,)), servers=(GATED,)))

    assert texts(page, ".waiters .reason") == ["Waiting for coder", "at the gate of ollama (http://127.0.0.1:11435)"]
    assert texts(page, ".waiters .details") == ["priority 5 · has waited 30 s · waits at most 4 min more"]
    assert fits_sideways(page)


def test_a_load_that_is_under_way_is_named(stage):
    loading = Loading(server="ollama", model="chat", bytes=14 * GIB, gpus=(address(1),), since=ago(4))
    page = stage.show(answer(gpu(0), gpu(1), loading=(loading,)))

    assert texts(page, "#loading li") == ["chat is loading ollama · needs 14.0 GiB · for 4 s · device 1"]


@at_both_sizes
def test_recent_loads_show_their_waits_and_outcomes_latest_first(stage):
    waited = {"waited_s": 30.2, "reason": "Waiting for coder to finish its answer", "evicted": ("coder",)}
    loads = [
        load("unknown", 50, "lost", gated=True),
        load("cpu", 40, "tiny", gated=True),
        load("failed", 30, "huge", gated=True),
        load("spilled", 20, "big", gated=False),
        load("whole", 10, "chat", gated=True, took_bytes=14 * GIB, load_s=6.0, client="192.0.2.7", **waited),
    ]
    page = stage.show(answer(gpu(), loads=loads))
    page.get_by_role("button", name="2 more").click()

    assert texts(page, ".load b") == ["whole", "spilled", "failed", "on the CPU", "result unknown"]
    chat, big, *_ = texts(page, ".load")
    assert chat.startswith("ollama loaded chat (14.0 GiB), after a wait of 30 s")
    assert "It waited for coder to finish its answer" in chat
    assert chat.endswith("loaded in 6 s · for 192.0.2.7")
    assert "bypassing its gate" in big
    assert "loaded in" not in big  # Its time is unknown.


def test_a_service_is_shown_as_stopped_starting_or_up(stage):
    stopped = Verdict(server="tts", name="tts", bytes=3 * GIB, reason="until a request starts it", state="stopped")
    page = stage.show(answer(gpu(), servers=(TTS,), unplaced=(stopped,)))
    assert texts(page, "#stopped li") == ["tts stopped until a request starts it needs 3.0 GiB"]
    assert texts(page, "#servers .figure") == ["stopped"]
    assert page.title() == "ok · vrammon"

    start = Loading(server="tts", model="tts", bytes=None, gpus=(), since=ago(2), is_start=True)
    stage.show(answer(gpu(), servers=(TTS,), loading=(start,)))
    assert texts(page, "#loading li") == ["tts is starting for 2 s"]
    assert texts(page, "#servers .figure") == ["starting"]

    stage.show(answer(gpu(), servers=(TTS,)))
    assert texts(page, "#servers .figure") == ["up"]


def test_the_tab_is_not_ok_while_something_needs_a_look(stage):
    answers = {
        "vllm down": answer(gpu(), servers=(down("vllm"),)),
        "2 servers down": answer(gpu(), servers=(down("a"), down("b"))),
        "1 waiting": answer(gpu(0, waiting=(WAITER,)), gpu(1, waiting=(WAITER,))),
        "reload refused": answer(gpu(), reload_refused="line 3: no"),
        "vllm down, warning, 1 waiting": answer(gpu(level="warning", waiting=(WAITER,)), servers=(down("vllm"),)),
    }
    assert [stage.show(each).title() for each in answers.values()] == [f"{words} · vrammon" for words in answers]


def test_two_vendors_cards_have_different_names(stage):
    nvidia = gpu(1, vendor="nvidia", ordinals=(0,), waiting=(WAITER,))
    page = stage.show(answer(gpu(0), nvidia))

    assert texts(page, ".tile .line:first-child b") == ["AMD device 0", "NVIDIA device 0"]
    assert [text.split(" · ")[0] for text in texts(page, ".title .details")] == ["AMD device 0", "NVIDIA device 0"]
    assert texts(page, ".waiters a") == ["NVIDIA device 0"]


@at_both_sizes
def test_the_gpu_in_trouble_is_on_the_first_screen_although_it_is_the_last_of_sixteen(stage):
    page = stage.show(answer(*map(gpu, range(15)), gpu(15, 23, level="critical")))

    assert is_on_screen(page, page.locator(".tile.critical"))
    assert fits_sideways(page)


def test_a_load_that_failed_through_a_gate_is_not_blamed_on_its_clients(stage):
    page = stage.show(answer(gpu(), servers=(structs.replace(GATED, failed_loads=("big",)),)))

    (notice,) = texts(page, ".notice")
    assert notice.startswith("big failed to load on ollama. Set needs for it")
    assert "clients" not in notice

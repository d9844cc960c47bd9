"""What the page says, and how it looks, for made-up answers."""

from tests.page.looking import at_both_sizes, everywhere, faint_texts, fits_sideways, is_on_screen, styles, texts
from tests.page.staging import NO_FIGURES, address, ago, answer, bad_day, event, gpu, holder, load, model, receipt
from tests.support.machines import HOSTILE
from vrammon.values.hardware import Pool
from vrammon.values.reports import Loading, ServerState, Waiter
from vrammon.values.text import GIB, size_text


@everywhere
def test_the_first_screen_shows_all_of_eight_gpus_and_leads_to_the_one_in_trouble(stage):
    page = stage.show(bad_day())

    assert page.title() == "critical, lost, vllm down, warning, paused, 1 waiting · vrammon"
    assert is_on_screen(page, page.locator("#overview")) and fits_sideways(page)
    assert texts(page, ".tile .level") == [
        "✓ ok",
        "▲ warning",
        "⊘ lost",
        "☾ asleep",
        "✓ ok",
        "✓ ok",
        "■ critical",
        "✓ ok",
    ]
    assert texts(page, ".summary .level") == ["■ 1 critical", "▲ 1 warning", "⊘ 1 lost", "✓ 4 ok", "☾ 1 asleep"]
    assert texts(page, ".tile")[6].endswith("96% 1.0 GiB left 1 waiting, a model spilled")
    assert [text.split(" · ")[0] for text in texts(page, ".title .details")] == [f"device {n}" for n in range(8)]
    assert texts(page, ".headline")[2] == "Gone because it is no longer on the bus"
    page.locator(".tile", has_text="critical").click()
    assert is_on_screen(page, page.locator(".gpu", has_text="device 6").locator(".headline"))


@everywhere
def test_all_text_is_legible_and_stays_so_when_it_is_out_of_date(stage):
    page = stage.show(bad_day(simulated=True, dry_run=True))
    assert not faint_texts(page) and faint_texts(page, least=10)  # so it does measure
    stage.show(bad_day())
    live = styles(page, ".level.ok", "color")

    stage.show(None)
    page.evaluate("scrollTo(0, 1500)")
    assert not faint_texts(page) and styles(page, ".level.ok", "color") != live
    assert is_on_screen(page, page.locator("#offline")) and "is out of date" in page.inner_text("#offline")
    assert page.title() == "not answering · vrammon" and len(texts(page, ".tile")) == 8


def test_it_follows_the_dark_setting(stage):
    page = stage.show(answer(gpu()))
    assert styles(page, "body", "backgroundColor") == ["rgb(244, 245, 247)"]
    page.emulate_media(color_scheme="dark")
    assert styles(page, "body", "backgroundColor") == ["rgb(15, 18, 22)"]


def test_the_title_is_calm_while_the_gpus_are(stage):
    asleep = gpu(1, state="asleep", cause="it is asleep", **NO_FIGURES)
    titles = [stage.show(answer(*gpus)).title() for gpus in ([gpu(), asleep], [asleep], [])]
    assert titles == ["ok · vrammon", "asleep · vrammon", "no GPU · vrammon"]


@everywhere
def test_one_timeline_near_the_top_tells_successes_from_other_attempts_as_the_chart_does(stage):
    day = bad_day()
    page = stage.show(answer(day.status.gpus[6], events=day.receipts + day.events))
    assert is_on_screen(page, page.locator(".event").first)

    page.get_by_role("button", name="Show all 7").click()
    latest_first = sorted(day.receipts + day.events, key=lambda each: each.time, reverse=True)
    assert texts(page, ".event .message") == [each.message for each in latest_first]
    kinds = ("freed", "no_effect", "failed", "dry_run", "restored")
    assert [texts(page, f".event.{kind} b") for kind in kinds] == [
        [word] for word in ("unloaded", "freed nothing", "failed", "dry run", "restored")
    ]
    listed, charted = (
        [[styles(page, f"{where}.{kind} .shape", name)[0] for name in ("d", "fill", "stroke")] for kind in kinds]
        for where in (".event", ".mark")
    )
    assert listed == charted
    assert len({(shape, fill == "none") for shape, fill, _ in listed}) == len({colour for *_, colour in listed}) == 5


def test_a_level_that_flaps_does_not_hide_a_receipt(stage):
    flaps = [event(level, age, "flap", level=level) for age, level in enumerate(["ok", "warning"] * 10)]
    page = stage.show(answer(gpu(), events=[receipt("no_effect", 100, "went", freed_bytes=None), *flaps]))
    assert texts(page, ".event .message") == ["flap", "flap", "went"]
    assert texts(page, ".event b") == ["effect unknown"]


@at_both_sizes
def test_it_shows_who_waits_what_is_reserved_what_spilled_and_a_pause(stage):
    page = stage.show(bad_day())
    assert texts(page, ".waiters li") == [
        "llama-3.3-70b needs 16.0 GiB Waiting for gemma3:27b: busy has waited 12 s · device 6"
    ]
    assert texts(page, ".holders li")[1:3] == [
        "R reserved for launches and loads 6.0 GiB",
        "available beyond that 10.0 GiB",
    ]
    assert "11.0 GiB spilled to the CPU for want of room" in texts(page, ".models li")[2]
    assert texts(page, ".notice")[1].startswith("Paused until") and "vrammon resume" in texts(page, ".notice code")

    queued = (Waiter(who="train.py", bytes=None, since=ago(600), reason="Waiting for room"),)
    by_choice = model("split", 8, on_cpu=2 * GIB)
    stage.show(answer(gpu(0, waiting=queued, models=(by_choice,)), gpu(1, waiting=queued)))
    assert texts(page, ".waiters li") == ["train.py Waiting for room has waited 10 min · on 2 GPUs"]
    assert "2.0 GiB is on the CPU" in texts(page, ".models li")[0] and not texts(page, ".models .warning")


@at_both_sizes
def test_a_model_is_next_to_be_evicted_only_on_a_gpu_that_is_short_and_a_stopped_one_does_not_stay(stage):
    page = stage.show(bad_day())
    assert texts(page, ".fate") == ["first in line", "next to be evicted", "stays", "leaving", "stopped"]
    calm, short, stays, *_ = styles(page, ".fate", "color")
    assert calm == stays != short
    assert texts(page, "#other-models .figure") == ["needs 3.0 GiB"]


@at_both_sizes
def test_each_term_is_explained_where_it_appears(stage):
    pools = {"vram": Pool(2 * GIB, 2 * GIB), "gtt": Pool(111 * GIB, 124 * GIB), "combined": 0.9}
    page = stage.show(answer(gpu(0, 23, unified=True, limit="host", level="critical", contended=True, **pools)))
    assert texts(page, ".facts div") == [
        "Pressure 96% how full its usable memory is",
        "Carve-out 2.0 of 2.0 GiB RAM that the firmware sets aside; full is normal",
        "GTT 111.0 of 124.0 GiB host RAM lent to the GPU, up to that ceiling",
        "Combined 90% the carve-out and GTT together",
    ]
    assert texts(page, ".contended")[0].startswith("Contended: memory is short")


def test_trouble_at_a_server_comes_with_what_to_do(stage):
    ungated = ServerState(name="a", kind="ollama", up=True, failed_loads=("big",))
    closed = ServerState(name="b", kind="vllm", up=None, gate_cause="127.0.0.1:8001: Address already in use")
    gate, failed = texts(stage.show(answer(gpu(), servers=(ungated, closed))), ".notice")
    assert failed == "big failed to load on a. A gate would make room first: see vrammon doctor."
    assert gate.startswith("The gate of b is closed: 127.0.0.1:8001: Address") and "give the gate another" in gate
    assert texts(stage.page, "#servers .figure") == ["up", "no answer yet"]


@at_both_sizes
def test_what_is_unknown_is_neither_summed_as_nothing_nor_drawn(stage):
    def holders(*sizes):
        return tuple(holder("python", size, 100 + number) for number, size in enumerate([1] * 6 + list(sizes)))

    blind = gpu(2, holders=holders(), state="unreadable", cause="its counter is garbage", **NO_FIGURES)
    page = stage.show(answer(gpu(0, holders=holders(None, None, None)), gpu(1, holders=holders(1, None)), blind))

    assert texts(page, ".holders button") == ["3 more, size unknown", "2 more, at least 1.0 GiB"]
    assert "? those of unknown size, or no known process 2.0 GiB" in texts(page, ".holders li")
    card = page.locator(".gpu").last
    assert card.locator(".holders li").count() == 6 and card.locator(".stack, .curve").count() == 0
    assert page.locator(".tile").last.locator(".meter span").count() == 0


def test_sizes_read_as_they_do_in_a_terminal(stage):
    sizes = (1200, 2.75, 2.25, 1, 0.999)
    page = stage.show(answer(gpu(holders=tuple(holder("python", size) for size in sizes), unowned=0)))
    assert texts(page, ".holders .fold .figure") == [size_text(int(size * GIB)) for size in sizes]


@at_both_sizes
def test_a_name_stays_text_in_its_place_and_fits(stage):
    names = (HOSTILE, "a\u202eb", "שלום", "x" * 500)
    page = stage.show(
        answer(
            gpu(
                holders=tuple(holder(name, 1, 900 + number, unit=name) for number, name in enumerate(names)),
                models=tuple(model(name, 1, f"{name} goes first") for name in names),
                waiting=tuple(Waiter(who=name, bytes=GIB, since=ago(1), reason=name) for name in names),
            ),
            gpu(1, name=" ".join(names)),
            events=[receipt("freed", age, f"Unloaded {name}") for age, name in enumerate(names)],
            loads=[load("whole", age, name, client=name) for age, name in enumerate(reversed(names))],
            loading=tuple(Loading(server="s", model=name, bytes=None, gpus=(), since=ago(1)) for name in names),
            servers=tuple(ServerState(name=name, kind="vllm", up=False, cause=name, url=name) for name in names),
        )
    )
    for part in (".holders", ".models", ".waiters", ".events", "#loads", "#loading", "#notices", "#servers"):
        assert '<img src=x onerror="window.pwned=1">' in texts(page, part)[0] and "a\\u202eb" in texts(page, part)[0]
    assert "\u202e" not in page.content() and page.locator("main img, main script").count() == 0
    row = page.locator(".holders li", has_text="שלום")
    assert row.locator("bdi").first.bounding_box()["x"] < row.locator(".pid").bounding_box()["x"]
    assert fits_sideways(page)


def test_a_link_to_a_card_leads_there_when_the_page_is_opened(stage):
    stage.open(f"#gpu-{address(6)}")
    page = stage.show(bad_day())
    assert is_on_screen(page, page.locator(".gpu", has_text="device 6").locator(".headline"))

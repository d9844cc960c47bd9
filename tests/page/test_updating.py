"""An update leaves the reader where they were."""

import pytest

from tests.page.looking import at_both_sizes, texts
from tests.page.staging import answer, bad_day, gpu, holder, receipt
from vrammon.values.reports import ServerState

SELECTED = "getSelection().toString()"


def with_holders(*pids, used=12):
    return gpu(0, used, holders=tuple(holder("python", 1 - place / 20, pid) for place, pid in enumerate(pids)))


def receipts(count):
    return [receipt("freed", 200 - number, f"Unloaded model {number}") for number in range(count)]


@at_both_sizes
def test_cut_lists_open_and_stay_open_with_the_focus_on_their_button(stage):
    page = stage.show(answer(with_holders(*range(1, 10)), events=receipts(14), older=30))
    assert (len(texts(page, ".event")), len(texts(page, ".pid"))) == (5, 6)
    page.get_by_role("button", name="3 more").click()
    page.get_by_role("button", name="Show all 14").press("Enter")

    stage.show(answer(with_holders(*range(1, 11)), events=receipts(15), older=30))
    assert (len(texts(page, ".event")), len(texts(page, ".pid"))) == (15, 10)
    assert texts(page, ".events li")[-1] == "vrammon history --all has 30 older ones."
    page.keyboard.press("Enter")
    assert len(texts(page, ".events li")) == 5 and texts(page, "#timeline button") == ["Show all 15"]


@at_both_sizes
def test_a_selected_pid_stays_selected_wherever_its_row_goes(stage):
    page = stage.show(answer(with_holders(11, 22, 33)))
    page.locator(".pid", has_text="22").click()
    for pids in ((22, 11, 33), (33, 44, 11, 22), (22, 33), (1, 2, 3, 4, 5, 6, 22)):
        stage.show(answer(with_holders(*pids, used=len(pids) + 8), events=receipts(len(pids))))
        assert page.evaluate(SELECTED) == "22" and texts(page, ".pid") == list(map(str, pids))

    page.evaluate("getSelection().empty()")
    stage.show(answer(with_holders(*pids)))
    assert texts(page, ".pid") == list("123456")


@at_both_sizes
def test_what_is_being_read_stays_in_place_when_more_comes_above_it(stage):
    gpus = [gpu(index) for index in range(8)]
    page = stage.show(answer(*gpus))
    page.locator(".tile").nth(4).click()
    card = page.locator(".gpu").nth(4)
    before = card.bounding_box()["y"]

    down = ServerState(name="vllm", kind="vllm", up=False, cause="Connection refused")
    stage.show(answer(with_holders(1, 2, 3), *gpus[1:], events=receipts(3), servers=(down,)))
    assert card.bounding_box()["y"] == pytest.approx(before, abs=1)


def test_a_page_that_was_updated_is_the_page_that_would_be_drawn_anew(stage):
    page = stage.show(bad_day())
    page.eval_on_selector("main", "main => { window.anew = main.cloneNode(true); }")
    for other in (answer(with_holders(5001, 4102), events=receipts(9)), answer(), answer(gpu(6), gpu(0))):
        stage.show(other)
        stage.show(bad_day())
        assert page.eval_on_selector("main", "main => main.isEqualNode(anew)")

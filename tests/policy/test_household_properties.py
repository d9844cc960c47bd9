"""What always holds in a household with gates, judged by what was really in memory."""

from collections import Counter

import pytest

from tests.support.stories import assert_counted, assert_none, assert_reached, played
from tests.support.stories.household import LAYOUTS, LONG_CONTEXT, MAX_WAIT_S, Household
from tests.support.world.referee import describe
from vrammon.values.text import GIB

# One worker runs them all, so that the stories are played once.
pytestmark = pytest.mark.xdist_group("households")


@pytest.fixture
def stories():
    return played(Household)


def requests_of(stories):
    return [request for story in stories for request in story.requests]


def test_the_policy_has_no_fault(stories):
    assert_none(stories, lambda story: [story.crash] if story.crash else [])
    assert_counted(stories, "a restart during a load or a render", 3)
    assert_counted(stories, "a configuration reload during a load or a render", 3)
    assert_counted(stories, "a hang-up during an answer or a load", 3)
    assert_counted(stories, "a hang-up in the queue", 3)


def test_no_load_fails_or_spills_while_evicting_idle_models_would_have_made_room(stories):
    def faults(story):
        return [describe(each) for each in story.shortfalls if not story.referee.excuse_for(each, story.ever_pinned)]

    assert_none(stories, faults)
    for layout in set(LAYOUTS):
        evictions = sum(len(story.unloads) for story in stories if story.layout == layout)
        assert_reached(evictions, 5, f"an eviction in the layout {layout}")
    waited = [request.use for request in requests_of(stories) if request.progress and request.outcome == "served"]
    assert_reached(sum(use.options == LONG_CONTEXT for use in waited), 5, "a reload that waited")
    assert_reached(sum(use.model == "comfyui" for use in waited), 5, "a render that waited")
    assert_reached(sum(use.keep_alive_s == 0 for use in waited), 5, "a request with keep_alive 0 that waited")


def test_no_byte_that_a_launch_was_granted_is_granted_again(stories):
    def faults(story):
        for launch in story.launches:
            if launch.lacked_memory_at and not story.is_unruly:
                yield f"{launch.name} lacked its {launch.size} GiB at {launch.lacked_memory_at:.2f}"

    assert_none(stories, faults)
    contested = [
        launch
        for story in stories
        for launch in story.launches
        if launch.granted_at and any(each.made_at < launch.granted_at < each.ended_at for each in story.requests)
    ]
    assert_reached(len(contested), 5, "a launch that was granted beside an open request")


def test_no_answer_is_cut(stories):
    assert_none(stories, lambda story: [f"request {each.number}" for each in story.requests if each.outcome == "cut"])
    assert_counted(stories, "a wait beside an answer that an unload would cut", 10)


def test_no_eviction_is_needless(stories):
    def faults(story):
        return [f"{each.model} at {each.at:.2f}" for each in story.referee.evictions if each.is_needless]

    assert_none(stories, faults)
    assert_counted(stories, "an eviction with a choice of victims", 20)


def test_no_pinned_model_is_evicted(stories):
    assert_none(stories, lambda story: story.pinned_victims)
    assert_counted(stories, "an eviction beside a pinned model", 3)


def test_every_request_gets_its_turn_before_max_wait(stories):
    def faults(story):
        for each in () if story.crash else story.requests:
            if each.outcome in (None, "refused") or (each.forwarded_at or 0) > each.made_at + MAX_WAIT_S:
                yield f"request {each.number} for {each.use.model}: {each.refusal or each.progress[-1:]}"

    assert_none(stories, faults)
    assert_reached(sum(bool(each.progress) for each in requests_of(stories)), 50, "a request that waited")


def test_each_unload_gets_one_receipt_for_no_more_than_its_model_held(stories):
    def faults(story):
        unloads = Counter(name for name, _ in story.unloads)
        receipts = Counter(each.model for each in story.receipts)
        if receipts - unloads or (unloads - receipts and not story.kills_at and not story.crash):
            yield f"unloads {unloads}, receipts {receipts}"
        # Without processes, nothing tells apart two programs that free memory at the same moment.
        for receipt in story.receipts if story.visible else ():
            largest = max(each.size_bytes for each in story.attempts if each.model == receipt.model)
            largest += story.servers["ollama"].overstates * GIB
            if (receipt.freed_bytes or 0) > largest:
                yield f"{receipt.model} freed {receipt.freed_bytes / GIB:.1f} GiB of {largest / GIB:.1f}"

    assert_none(stories, faults)
    assert_reached(sum(bool(each.freed_bytes) for story in stories for each in story.receipts), 30, "freed bytes")


def test_nothing_stays_reserved_or_busy_in_the_end(stories):
    def faults(story):
        for gpu in () if story.crash else story.status().gpus:
            if gpu.reserved or gpu.waiting:
                yield f"{gpu.reserved} bytes are reserved, and {gpu.waiting} wait"
            for model in gpu.models:
                if model.state != "resident" or model.reason == "busy":
                    yield f"{model.name} is {model.state}: {model.reason}"

    assert_none(stories, faults)
    left = sum(len(gpu.models) for story in stories if not story.crash for gpu in story.status().gpus)
    assert_reached(left, 10, "a model that was still loaded in the end")

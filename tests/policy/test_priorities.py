"""Who goes first at the gates: priorities, the linger, retries, and a model's own `max_wait`."""

import pytest

from tests.support.world import World
from vrammon.values.demands import UnloadDemand

LOAD_S = 2.0
SLACK_S = 1.5  # For the lists, the unload and the readings around a swap.
RANKED = [{"match": "chat", "priority": 10}, {"match": "batch", "priority": -10}]
ACROSS_AND_WITHIN = pytest.mark.parametrize("batch_server", ["llama", "ollama"])


def two_servers(models=RANKED, **eviction):
    world = World(visible=True, settings={"models": models, "eviction": eviction})
    world.scan_every_s = 5
    world.add_ollama({"chat": 14, "batch": 16, "embed": 12})
    world.add_llama({"batch": 16, "embed": 12})
    return world.run(1)


def saturate(world, server, name, work_s, workers=1, pause_s=0.0):
    """Starts clients that ask again after each answer. Returns the growing list of their requests."""
    tickets = []

    def work(ticket=None):
        if ticket is None or (ticket.ended_at and world.now >= ticket.ended_at + pause_s):
            ticket = world.request(server, name, work_s)
            tickets.append(ticket)
        world.after(0.1, lambda: work(ticket))

    for worker in range(workers):
        world.after(worker * work_s / workers, work)
    return tickets


def wait_of(ticket):
    return ticket.forwarded_at - ticket.made_at


def answered(world, *request):
    ticket = world.request(*request)
    while not ticket.ended_at:
        world.run(0.1)
    return ticket


@ACROSS_AND_WITHIN
def test_a_higher_priority_waits_only_for_running_requests(batch_server):
    world = two_servers()
    batch = saturate(world, batch_server, "batch", 6, workers=3)
    world.run(9)

    chat = answered(world, "ollama", "chat")

    assert wait_of(chat) <= 6 + SLACK_S
    assert [each for each in batch if each.forwarded_at and each.made_at > chat.made_at + 0.1] == []
    assert {each.outcome for each in batch} == {"served", None}


@ACROSS_AND_WITHIN
def test_a_lower_priority_waits_for_priority_idle(batch_server):
    world = two_servers(priority_idle="15s")
    chat = answered(world, "ollama", "chat")

    batch = answered(world, batch_server, "batch")

    assert batch.forwarded_at - chat.ended_at == pytest.approx(15, abs=SLACK_S)
    assert batch.progress[0] == "Waiting for chat, which has a higher priority, to be idle for 15 s"


@ACROSS_AND_WITHIN
def test_a_lower_priority_is_served_after_half_of_max_wait_and_then_gives_way_again(batch_server):
    world = two_servers(max_wait="30s", turn="5s", priority_idle="20s")
    chats = saturate(world, "ollama", "chat", 3, pause_s=1)
    world.run(5)
    batch = saturate(world, batch_server, "batch", 6, workers=2)
    world.run(62)

    assert 15 <= wait_of(batch[0]) <= 15 + 3 + SLACK_S
    assert [each.outcome for each in batch[:4]] == ["served"] * 4
    assert max(map(wait_of, chats[:-1])) <= LOAD_S + 6 + 2 * SLACK_S
    assert not world.shortfalls


def test_the_higher_priority_goes_first_although_it_came_later():
    world = two_servers()
    world.request("llama", "embed", 6)
    world.run(3)
    batch = world.request("llama", "batch")
    world.run(1)
    chat = world.request("ollama", "chat")
    world.run(10)

    assert chat.outcome == "served"
    assert not batch.forwarded_at


def test_a_priority_does_not_hold_up_a_model_that_fits():
    world = two_servers()
    world.servers["llama"].sizes["batch"] = 6
    saturate(world, "ollama", "chat", 3)
    world.run(5)

    assert wait_of(answered(world, "llama", "batch")) < SLACK_S


def embed_and_chat(load_s, **eviction):
    world = World(vram=12, visible=True, settings={"eviction": eviction})
    world.add_llama({"embed": 2}).load_s = load_s
    world.add_ollama({"chat": 10}).load_s = load_s
    return world.run(1)


def seconds_for_a_question(world):
    world.run(3)
    embedding = answered(world, "llama", "embed", 0.1)
    chat = answered(world, "ollama", "chat", 1)
    return chat.ended_at - embedding.made_at


def test_one_person_who_alternates_two_small_models_waits_a_few_seconds():
    world = embed_and_chat(0.3)

    assert max(seconds_for_a_question(world) for _ in range(4)) < 5
    assert not world.shortfalls


def test_the_linger_is_min_idle_where_the_file_sets_that():
    world = embed_and_chat(0.3, min_idle="10s")

    assert seconds_for_a_question(world) > 10


@pytest.mark.parametrize(("load_s", "linger_s"), [(0.3, 2), (3, 6), (20, 10)])
def test_the_linger_is_twice_the_load_time_within_limits(load_s, linger_s):
    world = embed_and_chat(load_s)
    embedding = answered(world, "llama", "embed")

    chat = answered(world, "ollama", "chat")

    assert chat.forwarded_at - embedding.ended_at == pytest.approx(linger_s, abs=1)


def test_an_agent_that_pauses_keeps_its_model_for_its_whole_turn():
    world = two_servers([])
    world.servers["llama"].load_s = 5
    saturate(world, "llama", "batch", 2, pause_s=3)
    world.run(6)

    chat = answered(world, "ollama", "chat")

    loaded_at = world.attempts[0].ended_at
    assert 30 <= chat.forwarded_at - loaded_at <= 30 + 2 + SLACK_S


def busy_with_long_chats():
    """Four chats run at all times, and each lasts longer than the embedding's client will wait."""
    world = two_servers([], turn="5s")
    chats = saturate(world, "ollama", "chat", 18, workers=4)
    return world.run(21), chats


@pytest.mark.parametrize(("server", "at_once"), [("llama", 1), ("llama", 3), ("ollama", 1)])
def test_a_client_that_times_out_and_retries_is_served_when_the_running_requests_end(server, at_once):
    world, _ = busy_with_long_chats()
    first = [world.request(server, "embed") for _ in range(at_once)]
    world.run(12)
    for ticket in first:
        world.give_up(ticket)
    world.run(3)

    retry = answered(world, server, "embed")

    assert retry.forwarded_at - first[0].made_at <= 18 + SLACK_S


def test_a_retry_is_served_although_its_first_try_was_left_to_its_own_server():
    world = two_servers([], turn="5s")
    saturate(world, "ollama", "chat", 18, workers=4)
    first = world.run(21).request("ollama", "embed")
    world.run(12).give_up(first)
    retry = world.run(3).request("ollama", "embed")
    world.run(12)

    assert first.forwarded_at
    assert retry.outcome == "served"


def test_nothing_is_evicted_for_a_client_that_does_not_retry():
    world, chats = busy_with_long_chats()
    embedding = world.request("llama", "embed")
    world.run(12).give_up(embedding)
    held = [each for each in chats if not each.forwarded_at]
    world.run(10)

    assert {round(each.forwarded_at - embedding.ended_at) for each in held} == {5}
    assert world.evicted == []


def test_a_retry_keeps_its_age_and_so_does_not_starve():
    world = two_servers(max_wait="30s", turn="5s", priority_idle="20s")
    saturate(world, "ollama", "chat", 3, pause_s=1)
    world.run(5)
    tries = [world.request("llama", "batch")]
    for _ in range(2):
        world.run(5).give_up(tries[-1])
        tries.append(world.run(1).request("llama", "batch"))
    world.run(10)

    assert 15 <= tries[-1].forwarded_at - tries[0].made_at <= 20


def impatient(**rule):
    return two_servers([{"match": "chat", **rule}])


@pytest.mark.parametrize("limit_s", [0, 5])
def test_a_model_with_its_own_max_wait_is_refused_that_soon(limit_s):
    world = impatient(max_wait=limit_s)
    world.launch(0, everything=True, hold=True)
    world.run(2)

    chat = answered(world, "ollama", "chat")

    assert chat.ended_at - chat.made_at == pytest.approx(limit_s, abs=0.5)
    assert "It was waiting for job50, for which memory is reserved" in chat.refusal


def test_on_timeout_forward_runs_the_model_on_the_cpu_during_a_game():
    world = impatient(max_wait=0, on_timeout="forward")
    world.launch(0, everything=True, hold=True)
    world.run(2).take("game", 23.8)
    world.run(2)

    chat = answered(world, "ollama", "chat")

    assert chat.outcome == "served"
    assert wait_of(chat) < 0.5
    assert not any(world.servers["ollama"].models["chat"].held.values())


def test_max_wait_zero_does_not_bound_the_unloading_of_an_idle_model():
    world = impatient(max_wait=0)
    world.servers["llama"].leave_s = 3
    answered(world, "llama", "batch")

    chat = answered(world, "ollama", "chat")

    assert chat.outcome == "served"
    assert 3 <= wait_of(chat) <= 3 + SLACK_S


def test_a_refused_request_leaves_the_model_in_its_way_open():
    world = impatient(max_wait=0, priority=10)
    world.request("llama", "batch", 30)
    world.run(5)

    assert answered(world, "ollama", "chat").outcome == "refused"
    assert wait_of(answered(world, "llama", "batch")) < 0.1


def test_an_own_max_wait_may_be_longer_than_the_usual_one():
    world = two_servers([{"match": "chat", "max_wait": "2m"}], max_wait="5s")
    world.request("llama", "batch", 12)
    world.run(5)

    assert answered(world, "ollama", "chat").outcome == "served"


def test_a_sleeping_server_is_not_woken_without_room_even_to_forward_a_request():
    world = impatient(max_wait=0, on_timeout="forward")
    vllm = world.add_server("vllm", gated=True, one_model=True, needs_restore=True)
    vllm.sizes["chat"] = 14
    vllm.load("chat", 14)
    world.run(3).ask(UnloadDemand(("chat",)))
    world.run(3).request("llama", "batch", 60)
    world.run(5)

    assert answered(world, "vllm", "chat").outcome == "refused"
    assert world.restored == []


@pytest.mark.parametrize("estimate", [16, None, 40])
def test_priorities_hold_where_ollama_is_the_only_server(estimate):
    world = World(settings={"models": RANKED, "eviction": {"priority_idle": "10s"}})
    world.add_ollama({"chat": 14, "batch": 16}).estimates["batch"] = estimate
    chat = answered(world.run(1), "ollama", "chat")
    batch = saturate(world, "ollama", "batch", 4, workers=2)

    assert world.run(16) and batch[0].forwarded_at - chat.ended_at >= 10
    assert wait_of(answered(world, "ollama", "chat")) <= 4 + SLACK_S

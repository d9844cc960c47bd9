"""Renders need what their workflows need, and a job is never deadlocked by its own room."""

import pytest
from msgspec import structs

from tests.support.world import World
from vrammon.policy import events
from vrammon.values.demands import GateRequest
from vrammon.values.models import OwnCall

OLLAMA_GATE = 11435
seen_or_not = pytest.mark.parametrize("visible", [True, False], ids=["processes seen", "processes hidden"])


def studio(visible=True, **options):
    world = World(visible=visible, **options)
    world.add_ollama({"chat": 8, "other": 8}, gate_ports=frozenset([OLLAMA_GATE]))
    world.add_llama({"coder": 8}, gate_ports=frozenset([8081]))
    world.add_comfyui({"small": (4, 10), "large": (9, 21)})
    return world.run(1)


def render(world, workflow):
    ticket = world.request("comfyui", workflow, 10)
    world.run(30)
    assert ticket.outcome == "served"


def chat(world):
    world.request("ollama", "chat")
    world.run(30)


def render_that_calls_ollama(world, workflow, model=""):
    comfyui = world.servers["comfyui"]
    use_of = comfyui.use_of
    comfyui.use_of = lambda *asked: structs.replace(use_of(*asked), calls=frozenset([OwnCall(OLLAMA_GATE, model)]))
    return world.request("comfyui", workflow, 60)


def call_from(world, command, server, name):
    """Asks at a gate, which has recognised the launched command as the client."""
    tell = world.tell

    def tell_with_caller(kind, *fields):
        is_request = kind is events.DemandMade and isinstance(fields[1], GateRequest)
        tell(kind, *fields, *[command] * is_request)

    world.tell = tell_with_caller
    ticket = world.request(server, name)
    world.tell = tell
    return ticket


@seen_or_not
def test_a_new_workflow_gets_the_gpu_although_an_earlier_one_was_small(visible):
    world = studio(visible)
    render(world, "small")
    chat(world)
    render(world, "large")
    assert world.evicted == ["chat"]


@seen_or_not
@pytest.mark.parametrize("order", [("small", "large"), ("large", "small")])
def test_a_workflow_that_is_known_to_be_small_evicts_nothing(visible, order):
    world = studio(visible)
    for workflow in order:
        render(world, workflow)
    chat(world)
    render(world, "small")
    assert world.evicted == []
    render(world, "large")
    assert world.evicted == ["chat"]


def test_a_workflow_is_remembered_by_its_digest_across_a_restart():
    world = studio()
    render(world, "small")
    chat(world.restart().run(5))
    render(world, "small")
    assert world.evicted == []


@seen_or_not
def test_a_workflow_borrows_its_own_room_for_a_call_and_gets_it_back(visible):
    world = studio(visible)
    job = render_that_calls_ollama(world, "large")
    call = world.run(5).request("ollama", "chat")
    assert world.run(10) and call.outcome == "served"
    assert world.evicted == ["chat"]
    assert world.run(60) and job.outcome == "served"


def test_a_request_at_another_gate_cannot_take_the_peak_of_a_workflow_that_calls_ollama():
    world = studio()
    job = render_that_calls_ollama(world, "large")
    unrelated = world.run(5).request("llama", "coder")
    call = world.run(1).request("ollama", "chat")
    assert world.run(20) and (call.outcome, unrelated.forwarded_at) == ("served", None)
    assert world.run(60) and (job.outcome, unrelated.outcome) == ("served", "served")


def test_a_request_for_another_model_than_the_workflow_names_cannot_take_its_peak():
    world = studio()
    job = render_that_calls_ollama(world, "large", "Chat:latest")
    unrelated = world.run(5).request("ollama", "other")
    call = world.run(1).request("ollama", "chat")
    assert world.run(20) and (call.outcome, unrelated.forwarded_at) == ("served", None)
    assert world.run(60) and (job.outcome, unrelated.outcome) == ("served", "served")


def test_a_borrower_stays_if_the_job_does_not_need_the_room():
    world = studio()
    render(world, "small")
    render_that_calls_ollama(world, "small")
    call = world.run(5).request("ollama", "chat")
    assert world.run(90).evicted == []
    assert call.outcome == "served"


def test_a_command_that_holds_the_gpu_may_call_a_gate_and_others_may_not():
    world = studio()
    launch = world.launch(20, hold=True)
    unrelated = world.run(5).request("ollama", "chat")
    call = call_from(world.run(1), launch.command, "ollama", "chat")
    assert world.run(10) and (call.outcome, unrelated.forwarded_at) == ("served", None)
    assert world.evicted == ["chat"]
    world.end(launch)
    assert world.run(10) and unrelated.outcome == "served"

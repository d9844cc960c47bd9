"""Scores the waits of each class of request: by its model's priority, and whether that model is warm."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from tests.judgement.spec import TICK_S
from tests.judgement.world import Instance, Job, World

CLASSES = ("warm", "high", "equal", "low")
AFTER_RENDER_S = 60.0  # A warm model should be back this long after a render has ended.
STEPS_S = 3 * TICK_S  # The world takes a tick each to pass a request on, to show a freed model, and to end an answer.


class Request(NamedTuple):
    kind: str  # One of CLASSES.
    wait_s: float  # From its first try until it started, failed, or the run ended.
    has_failed: bool
    timeouts: int
    is_late: bool  # It waited for longer than its priority allows.
    found_resident: bool | None  # Only for a warm model's request that came long enough after a render.


def requests_of(world: World) -> list[Request]:
    """Returns each request that was sent during the run."""
    requests = []
    for job in world.jobs:
        if not job.found:
            continue
        model = world.instances()[job.request.model]
        wait_s = (job.started or job.ended or world.now) - job.asked
        has_failed = job.was_turned_away or job.outcome not in ("served", None)
        found_resident = None
        if model.spec.warm and _is_long_after_render(world, job):
            found_resident = job.found[model.name] == "ready"
        is_late = wait_s > _longest_wait_s(world, job)
        requests.append(Request(_class_of(model), wait_s, has_failed, job.timeouts, is_late, found_resident))
    return requests


def score(requests: Sequence[Request]) -> dict[str, dict[str, float]]:
    rows = {}
    for kind in CLASSES:
        own = [request for request in requests if request.kind == kind]
        if not own:
            continue
        waits = sorted(request.wait_s for request in own)
        after_render = [request.found_resident for request in own if request.found_resident is not None]
        rows[kind] = {
            "requests": len(own),
            "failed": sum(request.has_failed for request in own),
            "timeouts": sum(request.timeouts for request in own),
            "median_s": round(waits[len(waits) // 2], 1),
            "p95_s": round(waits[len(waits) * 95 // 100], 1),
            "worst_s": round(waits[-1], 1),
            "late": sum(request.is_late for request in own),
            "after_render": len(after_render),
            "resident": sum(after_render),
        }
    return rows


def _class_of(model: Instance) -> str:
    if model.spec.warm:
        return "warm"
    if model.spec.priority == 0:
        return "equal"
    return "high" if model.spec.priority > 0 else "low"


def _longest_wait_s(world: World, job: Job) -> float:
    """Returns one request of a batch job, plus the model's own load, plus the batch's load if that had begun."""
    model = world.instances()[job.request.model]
    others = [each for each in world.instances().values() if each is not model]
    if len(others) != 1 or not others[0].spec.priority < 0 < model.spec.priority:
        return math.inf
    (batch,) = others
    longest_s = max(client.work[1] for client in batch.spec.clients) + _swap_s(batch, model)
    # The batch's load begins with the unload that makes room for it.
    if job.found[batch.name] != "ready" and job.found[model.name] != "ready":
        longest_s += _swap_s(model, batch)
    return longest_s


def _swap_s(outgoing: Instance, incoming: Instance) -> float:
    return outgoing.release_s + incoming.spec.size / incoming.rate + STEPS_S


def _is_long_after_render(world: World, job: Job) -> bool:
    """Whether a render has been asked for before, and all such renders had ended AFTER_RENDER_S earlier."""
    renders = [each for each in world.jobs if world.instances()[each.request.model].spec.server == "comfyui"]
    ends = [each.ended or math.inf for each in renders if each.asked <= job.asked]
    return bool(ends) and max(ends) + AFTER_RENDER_S <= job.asked

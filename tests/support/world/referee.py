"""Judges loads and evictions by what was really in memory. It knows nothing of the policy's accounts.

Where a verdict is in doubt, the policy gets the benefit of it.
"""

from collections import Counter
from dataclasses import dataclass

from vrammon.values.text import GIB, MIB

MARGIN_BYTES = 512 * MIB  # The policy may keep this much free on each GPU beyond what a load needs.
LONGEST_UNLOAD_S = 1.1  # No lifelike server takes longer to unload an idle model.
CRITICAL_SHARE = 0.9  # The default of `thresholds.critical`.


@dataclass(eq=False)
class Eviction:
    """An unload that the policy asked for, and how things really stood."""

    model: str
    at: float
    was_busy: bool
    is_needless: bool = False


class Referee:
    def __init__(self, world, *, grace_s):
        self._world = world
        self._grace_s = grace_s  # The policy cannot know what happened within this time before its decision.
        self._leaving = {}  # The eviction of each runner that has been asked to go.
        self.evictions = []

    def see_unload(self, server, name):
        """Judges an unload, together with the others that are asked for at the same moment."""
        runner = server.models.get(name)
        if runner is None:
            return
        eviction = Eviction(name, self._world.now, was_busy=bool(runner.running))
        self.evictions.append(eviction)
        self._leaving[runner, runner.attempt] = eviction

        def judge():
            gpus = [gpu for gpu, size in runner.held.items() if size]
            if gpus and not self._world.visible:
                gpus = server.gpus  # Nothing may have shown which of them the model is on.
            is_excused = runner.on_cpu or any(map(self._is_crowded, gpus))  # It is healed, or it relieves pressure.
            eviction.is_needless = bool(gpus) and not is_excused and not self._is_in_the_way(runner, gpus)

        self._world.after(0, judge)

    def excuse_for(self, attempt, pinned=()):
        """Returns why no gate could have saved a load that failed or spilled, or else None."""
        world = self._world
        server = world.servers[attempt.server]
        since = attempt.asked_at - self._grace_s
        changes = [
            growth for at, gpu, growth in world.others_log if gpu in server.gpus and since <= at <= attempt.ended_at
        ]
        if any(growth > 0 for growth in changes):
            return "another program grew meanwhile"
        if any(
            self._overlaps(ticket, since, attempt.ended_at) for ticket in world.tickets.values() if ticket.is_direct
        ):
            return "a request went around a gate meanwhile"
        fixed_bytes = sum(growth for at, gpu, growth in world.others_log if gpu in server.gpus and at < since)
        fixed_bytes += sum(
            max((each.size_bytes for each in world.attempts if each.model == name), default=0)
            for name in pinned
            if name != attempt.model
        )
        room_bytes = sum(world.capacity_bytes(gpu) - server.reserve_bytes - MARGIN_BYTES for gpu in server.gpus)
        if attempt.size_bytes > room_bytes - fixed_bytes:
            return "it does not fit beside other programs and pinned models"
        return None

    def _overlaps(self, ticket, since, until):
        return ticket.made_at <= until and (ticket.ended_at is None or ticket.ended_at >= since)

    def _is_crowded(self, gpu):
        """Whether another program has helped to make the GPU critical."""
        world = self._world
        return world.others_bytes(gpu) > 0 and world.used_bytes(gpu) >= CRITICAL_SHARE * world.capacity_bytes(gpu)

    def _is_in_the_way(self, victim, gpus):
        """Whether everything that is wanted now would lack room if this model stayed."""
        spare = {card.id: self._spare_bytes(card.id, victim) for card in self._world.cards}
        shared_bytes = 0  # What is wanted by servers that can use any GPU.
        for server, size_bytes in self._wanted(victim):
            need_bytes = size_bytes + server.reserve_bytes * len(server.gpus)
            if len(server.gpus) == 1:
                spare[server.gpus[0]] -= need_bytes
            else:
                shared_bytes += need_bytes
        if any(spare[gpu] < 0 for gpu in gpus):
            return True
        # A server that chooses its GPUs by what it sees free may have to be kept off one that is promised to a launch.
        since = self._world.now - self._grace_s
        if shared_bytes and any(self._world.promised_bytes(gpu, since) for gpu in spare):
            return True
        return shared_bytes > sum(max(0, size) for size in spare.values())

    def _spare_bytes(self, gpu, victim):
        world = self._world
        since = world.now - self._grace_s
        spare = world.capacity_bytes(gpu) - MARGIN_BYTES - world.others_bytes(gpu) - world.promised_bytes(gpu, since)
        spare -= sum(-growth for at, where, growth in world.others_log if where == gpu and growth < 0 and at >= since)
        for server in world.servers.values():
            for runner in server.runners():
                if runner is victim or (runner, runner.attempt) not in self._leaving:
                    spare -= self._committed_bytes(server, runner, gpu)
        # What was freed unasked may still be in the policy's lists and counters.
        for at, where, size, model in world.release_log:
            if where == gpu and at >= since - world.release_s and not self._was_evicted(model, at):
                spare -= size
        return spare

    def _was_evicted(self, model, freed_at):
        evictions = (each for each in self.evictions if each.model == model and not each.was_busy)
        return any(0 <= freed_at - each.at <= LONGEST_UNLOAD_S for each in evictions)

    def _committed_bytes(self, server, runner, gpu):
        held_bytes = runner.held.get(gpu, 0)
        attempt = runner.attempt
        if attempt is None or (attempt.ended_at and attempt.ended_at < self._world.now - self._grace_s):
            return held_bytes
        return max(held_bytes, attempt.peak.get(gpu, 0)) + server.reserve_bytes

    def _wanted(self, victim):
        """Returns each server with the further bytes that one of its models needs for the requests that are open."""
        since = self._world.now - self._grace_s
        wanted = Counter()
        for ticket in self._world.tickets.values():
            is_open = ticket.outcome == "queued" or self._overlaps(ticket, since, self._world.now)
            if ticket.server and is_open:
                key = (ticket.server, ticket.use.model)
                wanted[key] = max(wanted[key], self._growth_bytes(ticket, victim))
        return [(server, size_bytes) for (server, _), size_bytes in wanted.items() if size_bytes]

    def _growth_bytes(self, ticket, victim):
        server = ticket.server
        size_bytes = server.need_bytes(ticket.use)
        runner = server.models.get(ticket.use.model)
        if runner is None or (runner is not victim and (runner, runner.attempt) in self._leaving):
            return size_bytes
        if server.is_served_by(runner, ticket.use):
            return 0
        return max(1, size_bytes - sum(runner.held.values()))  # Even a smaller copy needs its server's reserve.


def describe(attempt):
    size = attempt.size_bytes / GIB
    return (
        f"{attempt.model} ({size:.1f} GiB) {attempt.outcome} at {attempt.ended_at:.2f}, begun at {attempt.began_at:.2f}"
    )

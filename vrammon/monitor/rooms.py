"""Answers requests for room: picks devices, evicts what must go, and promises the bytes to a launch."""

import asyncio
import time
from collections import Counter
from collections.abc import Callable
from contextlib import nullcontext

from vrammon.machine.files import Files
from vrammon.machine.lineage import started_at
from vrammon.monitor.evictor import CONFIRM_POLL_S, Evictor
from vrammon.monitor.observer import Observer
from vrammon.monitor.refusals import refusal
from vrammon.policy.ownership import Resident
from vrammon.policy.placement import Room, choose, device_available, needs_by_gpu, runtime_total, without_fallback
from vrammon.policy.promises import Lease
from vrammon.policy.watch import FRUITLESS, FRUITLESS_LIMIT, SETTLING
from vrammon.values.launches import Answer, Device, Grant, Request
from vrammon.values.models import Key
from vrammon.values.saved import Command
from vrammon.values.text import size_text

Progress = Callable[[str], None]

SCAN_PATIENCE_S = 2.0
MOST_ASKS = 2
THIS_MACHINE = Files()  # commands run here, whatever root is watched


def command_of(pid: int) -> Command | None:
    started = started_at(THIS_MACHINE, pid)
    return None if started is None else Command(pid, started)


class Rooms:
    def __init__(self, observer: Observer, evictor: Evictor) -> None:
        self._observer, self._planner, self._evictor = observer, observer.planner, evictor
        self._turn = asyncio.Lock()

    @property
    def is_making_room(self) -> bool:
        return self._turn.locked()

    def forget_ended_commands(self) -> None:
        if promises := self._planner.promises:
            running = [command for command in promises.commands() if command_of(command.pid) == command]
            promises.keep(running, time.monotonic())

    async def grant(self, request: Request, progress: Progress, caller: Command | None = None) -> Answer:
        waits_its_turn = request.evict or request.launch
        if waits_its_turn and self._turn.locked():
            progress("Waiting for an earlier request for room")
        async with self._turn if waits_its_turn else nullcontext():
            await self._look(request)
            if request.evict and not request.launch:
                request = without_fallback(request, self._rooms(request))
            answer = await self._make_room(request, progress)
            if request.launch and answer.grants:
                devices = tuple(grant.device for grant in answer.grants)
                promised = needs_by_gpu(devices, request.need)
                lease = Lease(caller, time.monotonic(), devices, promised, starting_engine=request.engine == "vllm")
                self._planner.promises.add(lease)
                self._observer.alarm.ring()
            return answer

    async def _look(self, request: Request) -> None:
        if any(device.vendor == "nvidia" for device in request.devices):
            self._observer.sampler.expect_use(wake=True)  # the user is about to use it
            await self._observer.sample()
            await self._observer.sampler.nvidia_answered()
        await self._observer.refresh(scan_patience_s=SCAN_PATIENCE_S)

    async def _make_room(self, request: Request, progress: Progress) -> Answer:
        found_idle: set[Key] = set()
        asked: Counter[Key] = Counter()
        fruitless = 0
        while True:
            self.forget_ended_commands()
            rooms = self._rooms(request)
            chosen = choose(request, rooms, self._planner.promises.users)
            needs = needs_by_gpu(chosen or (), request.need)
            short = {
                gpu: need - rooms[gpu].available for gpu, need in needs.items() if need > max(0, rooms[gpu].available)
            }
            if chosen and not short:
                return _granted(chosen, rooms)
            if request.evict and any(self._planner.is_settling(gpu) for gpu in (short or rooms)):
                await asyncio.sleep(CONFIRM_POLL_S)
                continue
            if not chosen:
                return Answer(refusal=refusal(request, rooms, self._planner) + self._servers_down(request))
            if fruitless >= FRUITLESS_LIMIT:
                return Answer(refusal=(f"Stopped: {FRUITLESS.reason.partition(',')[0]}.",))

            # Every victim is asked about busy before the first goes, so that a hopeless request evicts nothing.
            plan = [(gpu, victim) for gpu, missing in short.items() for victim in self._victims(gpu, missing)]
            if unasked := [victim for _, victim in plan if victim.server.asks_busy and victim.key not in found_idle]:
                asked.update(victim.key for victim in unasked)
                if max(asked.values()) > MOST_ASKS:
                    return Answer(refusal=("Stopped: the models that would have to go are busy, or do not answer.",))
                found_idle.update([victim.key for victim in unasked if await self._evictor.is_idle(victim)])
                continue
            if request.dry_run or self._planner.settings.eviction.dry_run:
                return self._rehearse(request, plan, _granted(chosen, rooms), progress)

            gpu, victim = plan[0]
            if not await self._is_still_first(gpu, victim):
                continue
            progress(f"Unloading {_described(victim, gpu)}")
            reason = f"room for {size_text(request.need)} was asked for"
            receipt = await asyncio.shield(self._evictor.evict(victim, gpu, reason))
            if receipt.outcome == "failed":
                progress(f"{victim.name} did not go: {(receipt.reason or '').partition('; ')[2]}")
            else:
                progress(f"{victim.name} freed {size_text(receipt.freed_bytes)}")
                fruitless = 0 if receipt.outcome == "freed" else fruitless + 1
            request = request.on(chosen)  # what was freed here must not be wasted
            await self._observer.refresh(scan_patience_s=SCAN_PATIENCE_S)

    async def _is_still_first(self, gpu: str, victim: Resident) -> bool:
        await self._observer.refresh(insist_on=victim.server.name)
        if not await self._evictor.is_idle(victim) or gpu not in self._planner.watches:
            return False
        first = self._planner.decide(gpu, time.monotonic(), making_room=True).victim
        return first is not None and first.key == victim.key

    def _rooms(self, request: Request) -> dict[str, Room]:
        now, planner, rooms = time.monotonic(), self._planner, {}
        for gpu in dict.fromkeys(device.gpu for device in request.devices):
            watch = planner.watches.get(gpu)
            if watch and watch.gpu.available is not None:
                decision = planner.decide(gpu, now, making_room=True)
                queue = decision.queue if decision.hold in (None, SETTLING) else []
                rooms[gpu] = Room(
                    watch.gpu,
                    watch.gpu.available + watch.pooled_bytes() - planner.promises.outstanding(gpu, now),
                    planner.ownership.bytes_of(queue, watch.gpu, planner.ownership.holders_of(watch.gpu)[1]),
                    planner.promises.unsized(gpu, now),
                )
        return rooms

    def _victims(self, gpu: str, missing: int) -> list[Resident]:
        victims = []
        for resident in self._planner.decide(gpu, time.monotonic(), making_room=True).queue:
            if missing > 0:
                victims.append(resident)
                missing -= resident.bytes_on(gpu) or 0
        return victims

    def _rehearse(
        self, request: Request, plan: list[tuple[str, Resident]], granted: Answer, progress: Progress
    ) -> Answer:
        for gpu, victim in plan:
            progress(f"Would unload {_described(victim, gpu)}")
        return granted if request.dry_run else Answer(refusal=("Nothing was evicted, because this is a dry run.",))

    def _servers_down(self, request: Request) -> tuple[str, ...]:
        states = self._observer.fleet.states() if request.evict else ()
        return tuple(f"{state.name} is down: {state.cause}" for state in states if state.up is False)


def _granted(devices: tuple[Device, ...], rooms: dict[str, Room]) -> Answer:
    return Answer(
        tuple(
            Grant(device=device, available=device_available(room, device), total=runtime_total(room.gpu, device))
            for device in devices
            for room in [rooms[device.gpu]]
        )
    )


def _described(victim: Resident, gpu: str) -> str:
    size = victim.bytes_on(gpu)
    return f"{victim.name} from {victim.server.name} ({'size unknown' if size is None else size_text(size)})"

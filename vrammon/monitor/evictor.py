"""Carries out the planner's decisions, one model at a time, and writes each a receipt."""

import asyncio
import time
from collections import Counter
from collections.abc import Callable

from msgspec import structs

from vrammon.history.store import Store
from vrammon.monitor.fleet import Member
from vrammon.monitor.observer import Observer
from vrammon.plumbing.log import log
from vrammon.plumbing.tasks import Tasks
from vrammon.policy.levels import is_critical
from vrammon.policy.ownership import Resident
from vrammon.policy.planner import Decision
from vrammon.policy.rules import GPU_UNKNOWN, Hold
from vrammon.policy.settlement import Settlement
from vrammon.policy.watch import FRUITLESS, Watch
from vrammon.servers.adapter import ServerError
from vrammon.values.reports import Event, Outcome
from vrammon.values.saved import Sleeper
from vrammon.values.text import size_text

CONFIRM_POLL_S = 0.1
SAVE_PATIENCE_S = 0.1
NOTHING_LISTED = Hold("no listed model is in this memory", "servers")


class Evictor:
    def __init__(self, observer: Observer, store: Store, save: Callable[[], None]) -> None:
        self._observer, self._planner, self._store, self._save = observer, observer.planner, store, save
        self.tasks = Tasks()
        self.evictions: Counter[tuple[str, str, Outcome]] = Counter()
        self.evicted_bytes: Counter[tuple[str, str]] = Counter()
        self._relieving: set[str] = set()
        self._restoring = False
        self._explained: dict[str, set[Hold]] = {}

    def consider(self) -> None:
        """Called after each sample. It starts whatever is due, and waits for nothing."""
        now = time.monotonic()
        critical = [gpu for gpu, watch in self._planner.watches.items() if is_critical(watch.level)]
        self._explained = {gpu: self._explained.get(gpu, set()) for gpu in critical}
        for gpu in critical:
            if gpu not in self._relieving:
                decision = self._planner.decide(gpu, now)
                if decision.victim:
                    self._relieving.add(gpu)
                    self.tasks.start(self._relieve(gpu, decision.victim))
                else:
                    self._explain(gpu, decision)

    def consider_restoring(self) -> None:
        if not self._restoring:
            for sleeper in self._planner.due_for_restoring(time.monotonic()):
                if member := self._observer.fleet.members.get(sleeper.server):
                    self._restoring = True
                    self.tasks.start(self._restore(member, sleeper))
                    break

    async def is_idle(self, victim: Resident) -> bool:
        """Asks a server that does not list busy. The planner hears of any answer but no."""
        member = self._observer.fleet.members.get(victim.server.name)
        if not victim.server.asks_busy or not member:
            return member is not None
        try:
            busy = await member.adapter.is_busy(victim.name)
        except ServerError as error:
            self._planner.found_unreachable(victim.key, f"asking whether it is busy failed: {error}", time.monotonic())
            return False
        if busy is False or (busy is None and victim.server.interrupt):
            return True
        self._planner.found_busy(victim.key, busy, time.monotonic())
        return False

    def evict(self, victim: Resident, gpu: str, reason: str) -> asyncio.Task[Event]:
        """The planner knows at once, so that no second victim is chosen. The task outlives whoever asked."""
        watch, member = self._planner.watches[gpu], self._observer.fleet.members[victim.server.name]
        settlement = self._planner.begin(victim, gpu, time.monotonic())
        return self.tasks.start(self._evict(member, victim, watch, settlement, reason))

    async def _relieve(self, gpu: str, candidate: Resident) -> None:
        try:
            await self._observer.refresh(insist_on=candidate.server.name)
            victim = self._victim_on(gpu)
            if victim is None or victim.server != candidate.server:
                return  # the next round insists on that one's server
            watch = self._planner.watches[gpu]
            if watch.level != "emergency" and not await self.is_idle(victim):
                return
            if (chosen := self._victim_on(gpu)) is None or chosen.key != victim.key:
                return
            if self._planner.settings.eviction.dry_run:
                self._planner.rehearse(victim, gpu, time.monotonic())
                self._record(self._draft(victim, watch, self._why(watch)), "dry_run", None)
            else:
                await self.evict(victim, gpu, self._why(watch))
        finally:
            await asyncio.sleep(CONFIRM_POLL_S / 2)  # so that a decision that keeps changing cannot spin
            self._relieving.discard(gpu)
            self._observer.alarm.ring()

    def _victim_on(self, gpu: str) -> Resident | None:
        return self._planner.decide(gpu, time.monotonic()).victim if gpu in self._planner.watches else None

    def _why(self, watch: Watch) -> str:
        left = f"{watch.level} with {size_text(watch.gpu.available)} available"
        if watch.notebook.note and watch.notebook.is_contended(watch.gpu):
            return f"{left}, down from {size_text(watch.notebook.note.available)}"
        return left

    def _draft(self, victim: Resident, watch: Watch, reason: str) -> Event:
        return structs.replace(
            self._observer.event("evicted", watch),
            server=victim.server.name,
            model=victim.name,
            expected_bytes=victim.bytes_on(watch.gpu.card.id),
            reason=reason,
        )

    async def _evict(
        self, member: Member, victim: Resident, watch: Watch, settlement: Settlement, reason: str
    ) -> Event:
        draft, accepted = self._draft(victim, watch, reason), False
        problem: str | None = "vrammon stopped before it could confirm this"
        log.info("evicting", gpu=draft.gpu, server=draft.server, model=draft.model, reason=reason)
        settlement.see(watch.gpu)
        following = self.tasks.start(self._follow(watch, settlement))
        try:
            if victim.server.needs_restore:
                self._save()
                await self._store.flush(SAVE_PATIENCE_S)
            await member.adapter.unload(victim.name)
            accepted = True
            problem = await self._confirm(member, victim, watch, settlement)
        except ServerError as error:
            problem = str(error)
        finally:
            following.cancel()
            left = accepted and (settlement.delisted or victim.name not in member.names)
            outcome: Outcome = "failed" if not left else "freed" if settlement.had_effect else "no_effect"
            stalled = self._planner.finish(victim, settlement, time.monotonic(), accepted=accepted, left=left)
            told = structs.replace(draft, reason=f"{reason}; {problem}" if problem else reason)
            receipt = self._record(told, outcome, settlement.freed if left else None)
            if stalled:
                self._explained.setdefault(draft.gpu, set()).add(FRUITLESS)
                log.warning("eviction is paused", gpu=draft.gpu, reason=FRUITLESS.reason)
            self._save()
        return receipt

    async def _follow(self, watch: Watch, settlement: Settlement) -> None:
        while True:
            await asyncio.sleep(CONFIRM_POLL_S)
            await self._observer.sample()
            settlement.see(watch.gpu)

    async def _confirm(self, member: Member, victim: Resident, watch: Watch, settlement: Settlement) -> str | None:
        """Returns what went wrong. A server's 200 proves nothing: only its list and the counters do."""
        settle_s = self._planner.settings.eviction.settle_s
        deadline = time.monotonic() + settle_s
        while time.monotonic() < deadline and not settlement.is_over(watch.gpu):
            if not settlement.delisted:
                await self._observer.fleet.list_one(member)
                settlement.delisted = victim.name not in member.names
            await asyncio.sleep(CONFIRM_POLL_S)
            settlement.see(watch.gpu)
        if not settlement.delisted and victim.name in member.names:
            later = ", and may go when its request ends" if victim.server.drains else ""
            return f"it was still loaded after {settle_s:g} s{later}"
        return "the GPU could not be read afterwards" if settlement.freed is None else None

    def _record(self, draft: Event, outcome: Outcome, freed: int | None) -> Event:
        name = "eviction_failed" if outcome == "failed" else "evicted"
        receipt = structs.replace(draft, event=name, outcome=outcome, freed_bytes=freed)
        self.evictions[receipt.gpu, receipt.server or "", outcome] += 1
        if outcome == "freed":
            self.evicted_bytes[receipt.gpu, receipt.server or ""] += freed or 0
        shown = ("gpu", "server", "model", "outcome", "expected_bytes", "freed_bytes", "reason")
        (log.info if outcome in ("freed", "dry_run") else log.warning)(
            "would evict" if outcome == "dry_run" else name, **{field: getattr(receipt, field) for field in shown}
        )
        self._store.record(receipt)
        self._observer.hooks.emit(receipt)
        return receipt

    def _explain(self, gpu: str, decision: Decision) -> None:
        if decision.hold and decision.hold.passing:
            return
        open_ones = [hold for _, hold in self._planner.unplaced() if hold is GPU_UNKNOWN]
        holds = [hold for _, hold in decision.staying]
        if decision.hold and (decision.queue or holds):
            holds = [decision.hold]
        members = self._observer.fleet.members
        down = [Hold(f"server {name} is down") for name, member in members.items() if member.up is False]
        holds = list(dict.fromkeys(holds + open_ones)) or down
        if not holds and any(member.up is None for member in members.values()):
            return
        if not self._explained[gpu].issuperset(holds or [NOTHING_LISTED]):
            self._explained[gpu].update(holds := holds or [NOTHING_LISTED])
            log.warning(
                "nothing may be evicted",
                gpu=gpu,
                reason="; ".join(hold.reason for hold in holds),
                setting=", ".join(dict.fromkeys(hold.setting for hold in holds if hold.setting)) or None,
            )

    async def _restore(self, member: Member, sleeper: Sleeper) -> None:
        try:
            await member.adapter.restore(sleeper.model)
            log.info("restored", server=sleeper.server, model=sleeper.model)
            if watch := self._planner.watches.get(next(iter(sleeper.bytes), "")):
                event = self._observer.event("restored", watch)
                self._observer.hooks.emit(structs.replace(event, server=sleeper.server, model=sleeper.model))
        except ServerError as error:
            log.warning("restore failed", server=sleeper.server, model=sleeper.model, cause=str(error))
        finally:
            self._planner.sleepers.tried(sleeper, time.monotonic())
            self._restoring = False
        await self._observer.fleet.list_one(member)

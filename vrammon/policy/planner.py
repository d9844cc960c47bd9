"""Everything known about GPUs and models, and from that, who goes next."""

from collections.abc import Sequence
from typing import NamedTuple

from vrammon.policy import rules
from vrammon.policy import watch as holds
from vrammon.policy.levels import level_of
from vrammon.policy.loads import LOADING_S, EarlyListings, Runners, Silences
from vrammon.policy.ownership import Ownership, Resident, join
from vrammon.policy.promises import Lease, Promises
from vrammon.policy.restoring import Sleepers
from vrammon.policy.rules import Case, Hold
from vrammon.policy.settlement import Settlement
from vrammon.policy.usage import Load, Pause, Usage
from vrammon.policy.watch import Watch
from vrammon.settings.schema import Settings, thresholds_for
from vrammon.values.hardware import Card, Level, Measure, Process
from vrammon.values.models import Key, Listed, Traits
from vrammon.values.saved import Saved, Sleeper

PLACING_S = 30.0  # how long after a load a scan may still find it on another GPU
BUSY_PAUSE_S, UNREACHABLE_PAUSE_S, BLIND_PAUSE_S = 2.0, 10.0, 60.0
FIRST_RETRY_S, LAST_RETRY_S = 30.0, 1800.0


class Change(NamedTuple):
    gpu: str
    previous: Level


class Decision(NamedTuple):
    hold: Hold | None  # why nothing on this GPU goes now
    queue: list[Resident]  # who may go, in order
    staying: list[tuple[Resident, Hold]]

    @property
    def victim(self) -> Resident | None:
        return self.queue[0] if self.queue and not self.hold else None


class Planner:
    def __init__(self, settings: Settings, now: float, *, watching: bool = True) -> None:
        self.settings, self._watching = settings, watching
        self.watches: dict[str, Watch] = {}
        self.ownership, self.promises, self.sleepers = Ownership(), Promises(), Sleepers()
        self.usage = Usage(now)
        self.cards: tuple[Card, ...] = ()
        self.processes: Sequence[Process] | None = None
        self._lists: dict[str, tuple[Traits, Sequence[Listed]]] = {}
        self._runners, self._early, self._silences = Runners(), EarlyListings(), Silences()
        self._recent_loads: list[tuple[Load, float, set[str]]] = []  # when, and the GPUs that have noted it
        self._evicting: dict[Key, set[str]] = {}
        self._saved: Saved | None = None  # its notes wait until every server has been heard
        self._unheard = {server.name for server in settings.servers}

    def resume(self, saved: Saved, now: float) -> None:
        self._saved = saved
        for sleeper in saved.sleepers:
            self.sleepers.add(sleeper, now)
        for command in saved.commands:
            self.promises.add(Lease(command, now))

    def reconfigure(self, settings: Settings) -> None:
        self.settings = settings
        self._unheard &= {server.name for server in settings.servers}
        self.usage.apply(settings.models)
        if not settings.eviction.dry_run:
            for watch in self.watches.values():
                watch.rehearsed.clear()

    def interrupt(self) -> None:
        self.sleepers.interrupt()
        for watch in self.watches.values():
            watch.levels.interrupt()

    def see_gpus(self, cards: tuple[Card, ...], gpus: Sequence[Measure], now: float) -> list[Change]:
        if cards != self.cards:
            self.cards = cards
            self._join()
        before, self.watches, changes = self.watches, {}, []
        for gpu in gpus:
            thresholds = thresholds_for(self.settings, gpu.card.id)
            watch = self.watches[gpu.card.id] = before.get(gpu.card.id) or Watch(gpu, thresholds)
            holds_models = bool(self.ownership.in_memory_of(gpu)) or self._silences.hold_models_on(gpu.card.id)
            watch.update(gpu, thresholds, holds_models, now)
            if not self._watching:
                watch.levels.level = level_of(thresholds, gpu)
            if watch.announced is None and watch.level != "unknown":
                watch.announced = "ok"  # starting at ok is no event
            if watch.announced and watch.announced != watch.level:
                changes.append(Change(gpu.card.id, watch.announced))
                watch.announced = watch.level
        for server in self._silences.ended(self.watches):
            self._silences.forget(server)
            self.usage.see(server, (), (), now)
        self.promises.see_gpus(gpus)
        self.sleepers.see_gpus({gpu: watch for gpu, watch in self.watches.items() if not self.is_settling(gpu)}, now)
        self._resume_notes()
        return changes

    def see_models(self, server: Traits, models: Sequence[Listed] | None, now: float) -> None:
        """None: the server did not answer. Its models are out of reach, but what was seen of them is kept."""
        loads = []
        if models is None:
            self._silences.fell_silent(server.name)
        else:
            models = self._early.correct(server, models, self.watches, now)
            loads = self.usage.see(server.name, models, self.settings.models, now)
        if self._lists.get(server.name) != (server, models or ()):
            self._lists[server.name] = server, models or ()
            self._join()
        if models is not None:
            residents = [self.ownership.residents[server.name, model.name] for model in models]
            self._silences.answered(server.name, {gpu for resident in residents for gpu in resident.gpus}, now)
        if loads and self._watching:  # to a single look, every model is new
            self._runners.load_finished(server.name)
            self._recent_loads += [(load, now, set()) for load in loads]
            self._note_loads(now)
        self.sleepers.see_models(server.name, models, now)
        self._unheard.discard(server.name)
        self._resume_notes()

    def forget_server(self, name: str) -> None:
        self._lists.pop(name, None)
        for memory in (self.usage, self._early, self._silences):
            memory.forget(name)
        self._join()

    def see_processes(self, processes: Sequence[Process], now: float) -> None:
        before, self.processes = self.processes, processes
        if processes == before:
            return
        self._join()
        self.promises.see_processes(processes, {gpu: watch.gpu for gpu, watch in self.watches.items()})
        self._runners.see(self.ownership, processes if before is None else before, now)
        self._note_loads(now)

    def decide(self, gpu: str, now: float, *, making_room: bool = False) -> Decision:
        watch, always = self.watches[gpu], self._evicts_always
        waivers = rules.MAKING_ROOM if making_room else watch.waivers(always)
        cases, staying = [], []
        for resident in self.ownership.in_memory_of(watch.gpu):
            use = self.usage.get(resident.key)
            assert use
            case = Case(resident, use, waivers, self.settings.eviction.min_idle_s, self._watching, now)
            if resident.key in watch.rehearsed and not making_room:
                staying.append((resident, Hold("a dry run would have evicted it", "eviction.dry_run")))
            elif hold := rules.why_it_stays(case):
                staying.append((resident, hold))
            else:
                cases.append(case)
        cases.sort(key=lambda case: rules.eviction_order(case, gpu))

        hold = None if making_room else watch.why_nothing_goes(always, self._is_loading(watch.gpu, now))
        if self.is_settling(gpu) and hold is not holds.CALM:
            hold = holds.SETTLING
        elif not hold and watch.level != "emergency" and self.promises.engine_is_starting(gpu, now):
            hold = holds.ENGINE_STARTING
        return Decision(hold, [case.resident for case in cases], staying)

    def is_contended(self, watch: Watch) -> bool | None:
        return watch.is_contended(self._evicts_always)

    def unplaced(self) -> list[tuple[Resident, Hold]]:
        placed = {
            resident.key for watch in self.watches.values() for resident in self.ownership.in_memory_of(watch.gpu)
        }
        return [
            (resident, rules.why_it_is_on_no_gpu(resident, use))
            for key, resident in self.ownership.residents.items()
            if key not in placed and (use := self.usage.get(key))
        ]

    def due_for_restoring(self, now: float) -> list[Sleeper]:
        """None while a command started by `exec` runs, unless it is a listed server: a sleeping vLLM still runs."""
        due = self.sleepers.due(self.settings.eviction.restore_after_s, now)
        if not due:
            return []
        served = (process for processes in self.ownership.served.values() for process in processes)
        servers = {pid for process in served for pid in (process.pid, *process.ancestors)}
        return due if self.promises.are_all_among(servers) else []

    def is_settling(self, gpu: str) -> bool:
        return any(gpu in gpus for gpus in self._evicting.values())

    def found_busy(self, key: Key, busy: bool | None, now: float) -> None:
        """A server that was asked said busy, or could not say."""
        if not (use := self.usage.get(key)):
            return
        if busy:
            use.last_used, use.known = now, True
            use.pause = Pause(now + BUSY_PAUSE_S, "busy", "thresholds.emergency", for_being_busy=True)
        else:
            hold = rules.CANNOT_SHOW_BUSY
            use.pause = Pause(now + BLIND_PAUSE_S, hold.reason, hold.setting, for_being_busy=True)

    def found_unreachable(self, key: Key, reason: str, now: float) -> None:
        if use := self.usage.get(key):
            use.pause = Pause(now + UNREACHABLE_PAUSE_S, reason, for_being_busy=True)

    def begin(self, resident: Resident, gpu: str, now: float) -> Settlement:
        watch = self.watches[gpu]
        # Unified GPUs share the host's RAM, so one eviction may relieve them all.
        sharing = {other for other, each in self.watches.items() if watch.gpu.card.unified and each.gpu.card.unified}
        touched = self._evicting[resident.key] = {gpu, *sharing, *resident.gpus} & self.watches.keys()
        notes = {other: note for other in touched if (note := self.watches[other].notebook.note)}
        self.usage.evicting(resident.key, notes, now)
        self._expect_restore(resident, gpu, None, now)
        return Settlement(resident, watch.gpu)

    def finish(self, resident: Resident, settlement: Settlement, now: float, *, accepted: bool, left: bool) -> bool:
        """Returns whether eviction on this GPU now waits for further growth."""
        gpu = settlement.before.card.id
        for touched in self._evicting.pop(resident.key, set()) & self.watches.keys():
            self.watches[touched].fresh_after = now
        use = self.usage.get(resident.key)
        if left:
            self._expect_restore(resident, gpu, settlement.freed, now)
        elif use and accepted and use.listed.busy and resident.server.drains:
            use.pause = Pause(now + FIRST_RETRY_S, "it was asked to go when its request ends")
            return False
        elif use:
            self.usage.not_evicted(resident.key)
            retry_s = min(FIRST_RETRY_S * 2 ** min(use.failures, 8), LAST_RETRY_S)
            use.pause, use.failures = Pause(now + retry_s, "its last unload failed"), use.failures + 1
        return accepted and gpu in self.watches and self.watches[gpu].settled(settlement)

    def rehearse(self, resident: Resident, gpu: str, now: float) -> None:
        for touched in {gpu, *resident.gpus} & self.watches.keys():
            self.watches[touched].rehearsed[resident.key] = resident.bytes_on(touched)
            self.watches[touched].fresh_after = now

    def to_save(self, boot_id: str | None) -> Saved:
        if self._saved:
            models, notes = self._saved.models, self._saved.notes
        else:
            uses = ((key, self.usage.get(key)) for key in self.ownership.residents)
            models = frozenset(key for key, use in uses if use and not use.listed.loading)
            notebooks = ((gpu, watch.notebook) for gpu, watch in self.watches.items())
            notes = {gpu: book.note for gpu, book in notebooks if book.note and not book.awaits_reading}
        return Saved(
            boot_id=boot_id, models=models, notes=notes, sleepers=self.sleepers.all(), commands=self.promises.commands()
        )

    @property
    def _evicts_always(self) -> bool:
        return self.settings.eviction.when == "always"

    def _join(self) -> None:
        self.ownership = join(list(self._lists.values()), self.processes or (), {card.id: card for card in self.cards})
        for watch in self.watches.values():
            if watch.rehearsed:
                watch.rehearsed = {key: size for key, size in watch.rehearsed.items() if self.usage.get(key)}

    def _resume_notes(self) -> None:
        if self._saved and not self._unheard and self.watches:
            if self._saved.models == self.ownership.residents.keys():
                for gpu in self._saved.notes.keys() & self.watches.keys():
                    self.watches[gpu].notebook.resume(self._saved.notes[gpu])
            self._saved = None

    def _note_loads(self, now: float) -> None:
        self._recent_loads = [recent for recent in self._recent_loads if now - recent[1] < PLACING_S]
        for load, _, noted in self._recent_loads:
            resident = self.ownership.residents.get(load.key)
            for gpu in self._possible_gpus(resident) - noted if resident else ():
                self.watches[gpu].notebook.load_finished(now, load.evicted_under.get(gpu))
                noted.add(gpu)
            if resident and resident.on_cpu:  # it counts whenever the limit turns to host, which is no new load
                noted.update(self.watches)

    def _possible_gpus(self, resident: Resident) -> set[str]:
        """A model whose GPU is still open may be on any."""
        if resident.on_cpu:
            return {gpu for gpu, watch in self.watches.items() if watch.gpu.limit == "host"}
        use = self.usage.get(resident.key)
        if resident.gpus or not use or use.listed.device != "gpu":
            return {gpu for gpu in resident.gpus if gpu in self.watches}
        return set(self.watches)

    def _is_loading(self, gpu: Measure, now: float) -> bool:
        for resident in self.ownership.in_memory_of(gpu):
            use = self.usage.get(resident.key)
            if use and use.loading_since is not None and now - use.loading_since < LOADING_S:
                return True
        lists = self._lists.values()
        return any(self._runners.is_loading(*listing, self.ownership, gpu.card.id, now) for listing in lists)

    def _expect_restore(self, resident: Resident, gpu: str, freed: int | None, now: float) -> None:
        if resident.server.needs_restore:
            sizes = {other: size or 0 for other, size in resident.gpus.items() if other in self.watches}
            sizes[gpu] = (resident.bytes_on(gpu) or 0) if freed is None else freed
            self.sleepers.add(Sleeper(resident.server.name, resident.name, sizes), now)

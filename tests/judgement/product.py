"""Translates between the simulated world and the policy's door. It decides nothing."""

import itertools
from collections import deque

from msgspec import structs

from tests.judgement.driver import Driver
from tests.judgement.spec import SCAN_S
from tests.judgement.world import RESERVE
from vrammon.policy import actions, events
from vrammon.policy.core import Policy
from vrammon.servers import KINDS
from vrammon.settings import Settings
from vrammon.values.demands import GateRequest
from vrammon.values.hardware import Card, Held, Host, Pool, Process, Reading, Sample
from vrammon.values.models import Listed, Listing, Load, Traits, Use
from vrammon.values.text import GIB

GPU = "0000:03:00.0"
INSTANT_S = 1e-6  # within one tick, things still happen one after another


def _rule_for(model, ranked):
    rule = {"match": model.name, "pinned": model.pinned}
    if ranked:
        rule |= {"priority": model.priority, "warm": model.warm}
    return rule


class Product(Driver):
    def __init__(self, machine, *, when, gated=False, ranked=True):
        """Without `ranked`, the configuration leaves out the scenario's priorities and warm models."""
        super().__init__(machine)
        kind, models = machine.gpu.kind, machine.models()
        self._gated, self._at, self._wake_at = gated, machine.now, machine.now
        self._card = Card(id=GPU, vendor="nvidia" if kind == "nvidia" else "amd", name=kind, unified=kind == "halo")
        self._server_of = {m.name: m.name if KINDS[m.server].abilities.one_model else m.server for m in models}
        self._pids = {model.name: pid for pid, model in enumerate(models, 100)}
        self._ports = {server: port for port, server in enumerate(dict.fromkeys(self._server_of.values()), 8000)}
        self._policy, self._to_do, self._numbers = Policy(machine.now), deque(), itertools.count(1)
        self._tickets, self._forwarded = {}, set()
        self._scanned_states, self._draining, self._jobs_before = None, set(), {}
        self._warming = {}  # By ticket, the model that the daemon itself is asking for.
        rules = [_rule_for(model, ranked) for model in models]
        servers = {self._server_of[model.name]: self._traits(model) for model in models}
        settings = Settings.from_dict({"eviction": {"when": when}, "models": rules})
        self._tell(events.Configured, settings, tuple(servers.values()))

    def tick(self):
        models = self.machine.models()
        self._draining &= {model.name for model in models if model.state == "ready"}
        if self.machine.now % SCAN_S == 0 or self._scanned_states != [model.state for model in models]:
            self._scan(models)
        if self.machine.now + 1000 * INSTANT_S >= self._wake_at:
            self._read()
        self._end_warming()
        self._act()

    def admit(self, request):
        if self._gated and request not in self._tickets:
            self._tickets[request] = next(self._numbers)
            self._tell(
                events.DemandMade,
                self._tickets[request],
                GateRequest(self._server_of[request.model], Use(request.model)),
            )
            self._act()
        return not self._gated or self._tickets.get(request) in self._forwarded

    def finished(self, request):
        if self._gated:
            self._end(self._tickets.pop(request), request.model)

    def abandoned(self, request):
        if ticket := self._tickets.pop(request, None):
            self._forwarded.discard(ticket)
            self._tell(events.DemandEnded, ticket)

    def _warm(self, action):
        ticket = next(self._numbers)
        self._warming[ticket] = action.name
        self._tell(
            events.DemandMade, ticket, GateRequest(action.server, Use(action.name), purpose="warm", name=action.name)
        )

    def _end_warming(self):
        for ticket, name in list(self._warming.items()):
            if ticket in self._forwarded and not self.machine.is_waking(name):
                del self._warming[ticket]
                self._end(ticket, name)

    def _end(self, ticket, name):
        self._forwarded.remove(ticket)
        if self._model(name).state != "ready":  # the world has no way to send it once more
            self._tell(events.LoadFailed, ticket, False)
        self._tell(events.DemandEnded, ticket)

    def _tell(self, kind, *fields):
        self._at = max(self._at + INSTANT_S, self.machine.now)
        self._to_do += self._policy.step(kind(*fields, at=self._at))

    def _act(self):
        while self._to_do:
            match action := self._to_do.popleft():
                case actions.WakeAt():
                    self._wake_at = action.time
                case actions.ListModels():
                    self._list(action.server)
                case actions.ListCatalogue():
                    names = tuple(name for name, server in self._server_of.items() if server == action.server)
                    self._tell(events.CatalogueListed, action.server, names)
                case actions.Warm():
                    self._warm(action)
                case actions.Observe():
                    for each in action.lists:
                        self._list(each.server)
                    self._read()
                    self._tell(events.Observed, action.ticket)
                case actions.AskBusy():
                    self._tell(events.BusyAnswered, action.key, self.machine.ask_busy(action.name))
                case actions.Unload():
                    self.machine.unload(action.name)
                    self._draining.add(action.name)
                    self._tell(events.UnloadAnswered, action.key)
                case actions.Restore():
                    self.machine.wake(action.name)
                    self._tell(events.RestoreAnswered, action.key)
                case actions.Examine():
                    model = self._model(self._warming.get(action.ticket) or self._request_of(action.ticket).model)
                    self._tell(events.Examined, action.ticket, Load(model.name, int(model.estimate * GIB)))
                case actions.Forward():
                    self._forwarded.add(action.ticket)
                    if action.ticket in self._warming:
                        self.machine.wake(self._warming[action.ticket])
                case actions.Conclude() if action.ticket in self._warming:
                    del self._warming[action.ticket]
                case actions.Conclude(answer=answer) if answer.refusal and (request := self._request_of(action.ticket)):
                    del self._tickets[request]
                    self.machine.turn_away(request)

    def _request_of(self, ticket):
        return next((request for request, number in self._tickets.items() if number == ticket), None)

    def _model(self, name):
        return next(model for model in self.machine.models() if model.name == name)

    def _traits(self, model):
        server, abilities = self._server_of[model.name], structs.asdict(KINDS[model.server].abilities)
        # In this world only Ollama and ComfyUI adapt to what is free, and they keep a reserve of the world's own.
        adapts = model.server in ("ollama", "comfyui")
        abilities |= {"spills": adapts, "hides_spills": False, "reserve": int(RESERVE * GIB) if adapts else 0}
        return Traits(
            name=server, kind=model.server, address=server, port=self._ports[server], gated=self._gated, **abilities
        )

    def _read(self):
        kind, total = self.machine.gpu.kind, int(self.machine.gpu.total * GIB)
        free, used, spilled = (int(size * GIB) for size in self.machine.counters())
        host = Host(total=total, available=free, gpu_reclaim=0) if kind == "halo" else None
        vram = Pool(0, GIB // 2) if host else Pool(used, total)
        gtt = Pool(used, total - GIB) if host else Pool(spilled, 32 * GIB) if kind == "amd" else None
        reading = Reading(card=self._card, at=max(self._at + INSTANT_S, self.machine.now), vram=vram, gtt=gtt)
        self._tell(events.GpusRead, Sample((self._card,), (reading,), host), reading.at)
        self._tell(events.Patrol)

    def _scan(self, models):
        """The world renews these figures only now and then, so that is when a scan ends."""
        self._scanned_states = [model.state for model in models]
        processes = tuple(
            Process(
                pid=self._pids[model.name],
                name=model.server,
                ports=frozenset({self._ports[self._server_of[model.name]]}),
                weights=model.name,
                held={GPU: Held(int(model.held * GIB))},
            )
            for model in models
            if model.state != "absent"
        )
        self._tell(events.ProcessesScanned, max(self._at, self.machine.now), processes)

    def _list(self, server):
        listed = (self._listed(model) for model in self.machine.models() if self._server_of[model.name] == server)
        self._tell(events.ModelsListed, server, max(self._at, self.machine.now), Listing(tuple(filter(None, listed))))

    def _listed(self, model):
        """As its real server would show it."""
        loading, size = model.state == "loading", int(model.held * GIB)
        if model.state != "ready" and not (loading and model.server in ("llama.cpp", "comfyui")):
            self._jobs_before.pop(model.name, None)
            return None
        if model.server == "comfyui":
            jobs = model.uses - self._jobs_before.setdefault(model.name, model.uses)
            return Listed(model.name, size or None, model.busy, loads=jobs)
        is_ollama = model.server == "ollama"
        return Listed(
            model.name,
            size if is_ollama else None,
            model.name in self._draining or None if is_ollama else model.busy,
            device="cpu" if model.on_cpu and not size else "gpu",
            on_cpu=int(model.on_cpu * GIB) if is_ollama else None,
            loading=loading,
            loads=int(not loading),
            activity=model.uses,
            weights=model.name,
        )

"""Takes in what was seen: a reading of the GPUs, a server's list, or a scan of the processes."""

from msgspec import structs

from vrammon.policy import contention, notifications
from vrammon.policy.actions import Measured
from vrammon.policy.demands import restore, running, sizes, unload
from vrammon.policy.events import GpusRead, ModelsListed, ProcessesScanned
from vrammon.policy.gpus.pressure import measure
from vrammon.policy.gpus.tracker import GpuTracker
from vrammon.policy.inputs import persistence
from vrammon.policy.models import lifecycle, receipts, reservations
from vrammon.policy.state.store import State
from vrammon.settings.schema import overrides_for, thresholds_for
from vrammon.values.hardware import Measure

GONE = "it is no longer on the bus, or no longer bound to its driver"


def gpus_read(state: State, event: GpusRead) -> None:
    was_scanned, state.processes_as_read = state.scan_seen_at >= state.read_at, state.processes or ()
    state.read_at, state.to_unix_time = state.now, event.unix_time - event.at
    if event.after_a_gap:
        restore.interrupt(state)
    measures = {each.card.id: measure(each, event.sample.host, state.settings) for each in event.sample.readings}
    measures = {name: each for name, each in measures.items() if not overrides_for(state.settings, name).ignore}
    cards = {card.id: card for card in event.sample.cards}
    for gpu in state.gpus.values():
        gpu.is_gone = gpu.id not in measures
        if gpu.is_gone:
            card = cards[gpu.id] = structs.replace(gpu.measure.card, partitions=None)  # its index is now another's
            measures[gpu.id] = Measure(card=card, at=state.now, state="unreadable", cause=GONE)
    changed = cards != state.cards or measures.keys() != state.gpus.keys()
    silent = {
        gpu
        for server in state.servers.values()
        if not server.up
        for model in server.models.values()
        if model.listed
        for gpu in model.place.gpus
    }
    for name, each in measures.items():
        thresholds = thresholds_for(state.settings, name)
        gpu = state.gpus[name] = state.gpus.get(name) or GpuTracker(each, thresholds)
        changed = changed or (each.limit != gpu.measure.limit and bool(state.ownership.on_cpu))
        if event.after_a_gap:
            gpu.levels.interrupt()
        gpu.see(each, thresholds, name in silent or bool(state.ownership.in_memory_of(each)), state.now)
    if changed:
        state.cards = cards
        lifecycle.rejoin(state)
    persistence.resume_baselines(state)
    receipts.see_reading(state)
    lifecycle.forget_the_gone(state)
    reservations.end_with(state, ())
    running.see_reading(state)
    unload.see_reading(state)
    for gpu in state.gpus.values():
        contention.see_reading(state, gpu, was_scanned=was_scanned)
    state.do(
        Measured(tuple(gpu.measure for gpu in state.gpus.values()), tuple(gpu.level for gpu in state.gpus.values()))
    )


def models_listed(state: State, event: ModelsListed) -> None:
    server = state.servers[event.server]
    before, server.asking, server.cause = server.listing, False, event.cause
    server.asked_at = max(server.asked_at, event.asked_at)
    if event.listing is None:
        was_up, server.up, server.failed_at = server.up, False, event.asked_at
        if was_up:
            state.join()
    else:
        lifecycle.see_listing(state, server, event.listing, event.asked_at)
        for name, mark in event.listing.failed.items():
            if before is None or before.failed.get(name) != mark:
                notifications.load_failed(state, server, name, is_news=before is not None)
                if model := running.find(server, name):
                    sizes.learn_from_failure(model)
        for model in server.models.values():
            if not model.reservation:
                sizes.learn(state, model)
    persistence.resume_baselines(state)


def processes_scanned(state: State, event: ProcessesScanned) -> None:
    before, state.processes = state.processes, event.processes
    state.scanned_at, state.scan_seen_at = event.began_at, state.now
    if before != event.processes or any(gpu.baselines.awaits_scan_since is not None for gpu in state.gpus.values()):
        lifecycle.rejoin(state)
        contention.see_processes(state, event.processes if before is None else before)
        for server in state.servers.values():
            if server.up and server.listing and any(listed.doubtful for listed in server.listing.models):
                lifecycle.see_listing(state, server, server.listing, server.answered_at)
        for model in state.models():
            if not model.reservation:
                sizes.learn(state, model)
    receipts.see_processes(state)

"""Takes in what was seen: a reading of the GPUs, a server's list, or a scan of the processes."""

from msgspec import structs

from vrammon.policy import contention
from vrammon.policy.actions import Measured
from vrammon.policy.demands import restore, running
from vrammon.policy.events import GpusRead, ModelsListed, ProcessesScanned
from vrammon.policy.gpus.pressure import measure
from vrammon.policy.gpus.tracker import GpuTracker
from vrammon.policy.inputs import persistence
from vrammon.policy.models import attempts, holdings, lifecycle, receipts, reservations, sizes
from vrammon.policy.room import ledger
from vrammon.policy.state.model import ServerRecord
from vrammon.policy.state.store import State
from vrammon.settings.schema import overrides_for, thresholds_for
from vrammon.values.hardware import Card, Measure

GONE = "it is no longer on the bus, or no longer bound to its driver"


def see_reading(state: State, event: GpusRead) -> None:
    was_scanned = state.scan_seen_at >= state.read_at
    state.read_at = state.now
    state.to_unix_time = event.unix_time - event.at
    if event.after_a_gap:
        restore.interrupt(state)
    _update_gpus(state, event)
    persistence.resume_baselines(state)
    receipts.see_reading(state)
    lifecycle.forget_gone_models(state)
    reservations.end_with(state, ())
    running.see_reading(state)
    attempts.see_reading(state)
    for gpu in state.gpus.values():
        ledger.see_reading(state, gpu)
        contention.see_reading(state, gpu, was_scanned=was_scanned)
    gpus = state.gpus.values()
    state.do(Measured(tuple(gpu.measure for gpu in gpus), tuple(gpu.level for gpu in gpus)))


def see_listing(state: State, server: ServerRecord, event: ModelsListed) -> None:
    server.asking = False
    server.cause = event.cause
    server.asked_at = max(server.asked_at, event.asked_at)
    if event.listing is None:
        _see_silence(state, server, event.asked_at)
    elif event.asked_at >= server.answered_at:  # An answer that a later one has overtaken is no news.
        before = server.listing
        lifecycle.see_listing(state, server, event.listing, event.asked_at)
        lifecycle.see_failures(state, server, before)
        for model in server.models.values():
            sizes.see_growth(state, model)
    persistence.resume_baselines(state)


def see_processes(state: State, event: ProcessesScanned) -> None:
    if event.began_at < state.scanned_at:
        return
    before = state.processes
    state.processes = event.processes
    state.scanned_at = event.began_at
    state.scan_seen_at = state.now
    if before != event.processes or any(gpu.baselines.awaits_scan_since is not None for gpu in state.gpus.values()):
        lifecycle.rejoin(state)
        contention.see_processes(state, event.processes if before is None else before)
        for server in state.servers.values():
            # Whether a doubtful model holds anything depends on its processes.
            if server.up and server.listing and any(listed.doubtful for listed in server.listing.models):
                lifecycle.see_listing(state, server, server.listing, server.answered_at)
    receipts.see_processes(state)


def _see_silence(state: State, server: ServerRecord, asked_at: float) -> None:
    was_up = server.up
    server.up = False
    server.failed_at = asked_at
    server.takes_no_gpu = False  # A restart is the usual remedy.
    if was_up:
        state.join()


def _update_gpus(state: State, event: GpusRead) -> None:
    cards = {card.id: card for card in event.sample.cards}
    measures = {}
    for reading in event.sample.readings:
        if not overrides_for(state.settings, reading.card.id).ignore:
            measures[reading.card.id] = measure(reading, event.sample.host, state.settings)
    for gpu in state.gpus.values():
        gpu.is_gone = gpu.id not in measures
        if gpu.is_gone:
            cards[gpu.id] = _without_index(gpu.measure.card)
            measures[gpu.id] = Measure(card=cards[gpu.id], at=state.now, state="unreadable", cause=GONE)

    has_changed = cards != state.cards or measures.keys() != state.gpus.keys()
    for name, each in measures.items():
        thresholds = thresholds_for(state.settings, name)
        if name not in state.gpus:
            state.gpus[name] = GpuTracker(each, thresholds)
        gpu = state.gpus[name]
        # A model on the CPU counts on a GPU only while host RAM is that GPU's limit.
        has_changed |= each.limit != gpu.measure.limit and bool(state.ownership.on_cpu)
        if event.after_a_gap:
            gpu.levels.interrupt()
        holds_models = any(model.listed for model in holdings.models_on(state, gpu))
        gpu.see(each, thresholds, holds_models, state.now)
    if has_changed:
        state.cards = cards
        lifecycle.rejoin(state)


def _without_index(card: Card) -> Card:
    """The index of a GPU that has gone is now another's."""
    return structs.replace(card, partitions=None)

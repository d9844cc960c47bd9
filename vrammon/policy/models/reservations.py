"""Bytes that were granted to a launch or a load, and that it has not yet taken."""

from collections.abc import Collection, Mapping
from typing import Any

from msgspec import structs

from vrammon.policy.gpus.tracker import GpuTracker
from vrammon.policy.state.ownership import held_bytes
from vrammon.policy.state.records import ModelRecord
from vrammon.policy.state.store import State
from vrammon.values.demands import Amend
from vrammon.values.launches import Device
from vrammon.values.saved import Command, Reservation

LAPSE_S = 120.0  # unless it is held, or a load's
ENGINE_START_S = 900.0  # compiling a large model takes minutes


def reserve(state: State, who: str, sizes: Mapping[str, int], model: ModelRecord | None = None, **more: Any) -> str:
    name = f"{state.now:.6f}-{len(state.reservations)}"
    if model:
        release_load(state, model)
        model.reservation, state.loads[name] = name, model
    draft = Reservation(id=name, who=who, since=state.now, bytes=dict(sizes), **more)
    gpus = [state.gpus[gpu] for gpu in sizes]
    state.reservations[name] = structs.replace(
        draft,
        own_before={gpu.id: _own(state, draft, gpu) for gpu in gpus},
        unexplained_before={gpu.id: _unexplained(state, gpu) - _walk(state, gpu)[1] for gpu in gpus},
    )
    return name


def release_load(state: State, model: ModelRecord) -> None:
    if model.reservation:
        del state.reservations[model.reservation], state.loads[model.reservation]
        model.reservation = None


def amend(state: State, order: Amend, caller: Command | None) -> None:
    found = state.reservations.get(order.reservation)
    if found is None or found.id in state.loads or (found.commands and caller not in found.commands):
        return
    commands = (*found.commands, order.child) if order.child else found.commands
    starting = found.starting_engine and not order.engine_started
    state.reservations[found.id] = structs.replace(found, commands=commands, starting_engine=starting)
    if order.released:
        del state.reservations[found.id]


def end_with(state: State, ended: Collection[Command]) -> None:
    """One whose command cannot be seen from here ends when it lapses."""
    for each in launches(state):
        running = tuple(command for command in each.commands if command not in ended)
        if not running and (each.commands or state.now - each.since >= LAPSE_S):
            del state.reservations[each.id]
        elif running != each.commands:
            state.reservations[each.id] = structs.replace(each, commands=running)


def launches(state: State) -> list[Reservation]:
    return [each for each in state.reservations.values() if each.id not in state.loads]


def taken(state: State, gpu: GpuTracker) -> dict[str, int]:
    return _walk(state, gpu)[0]


def outstanding(state: State, gpu: GpuTracker) -> dict[str, int]:
    """By reservation."""
    sizes = ((state.reservations[name], size) for name, size in taken(state, gpu).items())
    return {
        each.id: max(0, each.bytes[gpu.id] - size)
        for each, size in sizes
        if each.hold or each.id in state.loads or state.now - each.since < LAPSE_S
    }


def unsized(state: State, gpu: GpuTracker) -> int:
    """Launches that named no size, and may be about to take any."""
    return sum(each.bytes.get(gpu.id) == 0 and state.now - each.since < LAPSE_S for each in launches(state))


def users(state: State, device: Device) -> int:
    place = device.gpu, device.mask_index
    return sum((used.gpu, used.mask_index) == place for each in launches(state) for used in each.devices)


def engine_is_starting(state: State, gpus: Collection[str]) -> bool:
    starting = (each for each in state.reservations.values() if each.starting_engine)
    return any(state.now - each.since < ENGINE_START_S and each.bytes.keys() & gpus for each in starting)


def _walk(state: State, gpu: GpuTracker) -> tuple[dict[str, int], int]:
    """What each has taken, and how much of that is a guess.

    Where its own processes cannot be seen, the net growth that nobody else accounts for is taken to be the oldest's.
    """
    sizes, guessed = {}, 0
    for each in state.reservations.values():
        if gpu.id in each.bytes:
            if own := _own(state, each, gpu):
                sizes[each.id] = max(0, own - each.own_before.get(gpu.id, 0))
            else:
                before = each.unexplained_before.get(gpu.id)
                sizes[each.id] = 0 if before is None else max(0, _unexplained(state, gpu) - before - guessed)
                guessed += min(sizes[each.id], each.bytes[gpu.id])
    return sizes, guessed


def _own(state: State, reservation: Reservation, gpu: GpuTracker) -> int:
    """By a scan that is older than the reading, or bytes would be neither reserved nor used for a moment."""
    pids = {command.pid for command in reservation.commands}
    if model := state.loads.get(reservation.id):
        pids = {process.pid for process in state.ownership.served.get(model.traits.address, [])}
    processes = (each for each in state.processes_as_read if not pids.isdisjoint((each.pid, *each.ancestors)))
    return sum(held_bytes(process, gpu.measure.card) or 0 for process in processes if gpu.id in process.held)


def _unexplained(state: State, gpu: GpuTracker) -> int:
    """The bytes that no process was measured to hold, and no model is reported to, but one that is loading.

    Of a model that is leaving, only the counters have news.
    """
    measure, holders = gpu.measure, state.ownership.holders.get(gpu.id, [])
    accounts = {model: account for model in state.leaving.values() if (account := model.account_on(gpu.id))}
    leaving_pids = {pid for model in accounts for pid in model.place.pids}
    unmeasured = (model for model in state.models_in(gpu) if not (model.place.pids or model.reservation))
    explained = sum(holder.bytes or 0 for holder in holders if holder.pid not in leaving_pids)
    explained += sum(model.place.bytes_on(gpu.id) or 0 for model in unmeasured if model not in accounts)
    explained += sum(account.yet_to_come for account in accounts.values())
    whole = measure.pool if measure.limit == "host" else measure.span or measure.pool
    return whole - (gpu.free or 0) - explained

"""The bytes that were granted to launches."""

from collections.abc import Collection, Mapping

from msgspec import structs

from vrammon.policy.gpus.tracker import GpuTracker
from vrammon.policy.state.ownership import held_bytes
from vrammon.policy.state.store import State
from vrammon.values.demands import Amend
from vrammon.values.launches import Device
from vrammon.values.saved import Command, Reservation

LAPSE_S = 120.0  # A command has this long to take its memory, unless it holds it.
ENGINE_START_S = 900.0  # Compiling a large model takes minutes.


def add(state: State, draft: Reservation, unowned: Mapping[str, int]) -> str:
    """Makes the reservation and returns its id. `unowned` is each GPU's memory that nobody accounts for so far."""
    state.serial += 1
    name = f"{state.now:.6f}-{state.serial}"  # The time keeps it apart from those that a restart has resumed.
    own = {gpu.id: _held_by_commands(state, draft, gpu) for gpu in state.gpus_named(draft.bytes)}
    state.reservations[name] = structs.replace(draft, id=name, own_before=own, unexplained_before=dict(unowned))
    return name


def amend(state: State, order: Amend, caller: Command | None) -> None:
    """Takes in news from the process that made a reservation."""
    reservation = state.reservations.get(order.reservation)
    if reservation is None or (reservation.commands and caller not in reservation.commands):
        return
    if order.child:
        reservation = structs.replace(reservation, commands=(*reservation.commands, order.child))
    if order.engine_started:
        reservation = structs.replace(reservation, starting_engine=False)
    state.reservations[reservation.id] = reservation
    if order.released:
        del state.reservations[reservation.id]


def end_with(state: State, ended: Collection[Command]) -> None:
    """Ends the reservations whose commands have all ended."""
    for reservation in list(state.reservations.values()):
        running = tuple(command for command in reservation.commands if command not in ended)
        if running:
            state.reservations[reservation.id] = structs.replace(reservation, commands=running)
        # One whose command cannot be seen from here ends when it lapses.
        elif reservation.commands or has_lapsed(state, reservation):
            del state.reservations[reservation.id]


def outstanding(state: State, gpu: GpuTracker, unowned: int) -> dict[str, int]:
    """Returns, for each reservation that still binds, the bytes that its command has yet to take."""
    sizes = {}
    taken, _ = _taken(state, gpu, unowned)
    for name, size in taken.items():
        reservation = state.reservations[name]
        if reservation.hold or not has_lapsed(state, reservation):
            sizes[name] = max(0, reservation.bytes[gpu.id] - size)
    return sizes


def lapsed_bytes(state: State, gpu: GpuTracker, unowned: int) -> int:
    """Returns the bytes that running commands asked for and have not taken, and that are no longer reserved."""
    taken, _ = _taken(state, gpu, unowned)
    lapsed = taken.keys() - outstanding(state, gpu, unowned).keys()
    return sum(max(0, state.reservations[name].bytes[gpu.id] - taken[name]) for name in lapsed)


def unclaimed(state: State, gpu: GpuTracker, unowned: int) -> int:
    """Returns the part of `unowned` that is not put down to any launch."""
    _, guessed = _taken(state, gpu, unowned)
    return unowned - guessed


def unsized(state: State, gpu: GpuTracker) -> int:
    """Counts the launches that named no size, and that may be about to take any."""
    reservations = state.reservations.values()
    return sum(each.bytes.get(gpu.id) == 0 and not has_lapsed(state, each) for each in reservations)


def users(state: State, device: Device) -> int:
    """Counts the launches that run on this device."""
    devices = (used for reservation in state.reservations.values() for used in reservation.devices)
    return sum(used.gpu == device.gpu and used.mask_index == device.mask_index for used in devices)


def engine_is_starting(state: State, gpus: Collection[str]) -> bool:
    for reservation in state.reservations.values():
        is_starting = reservation.starting_engine and state.now - reservation.since < ENGINE_START_S
        if is_starting and not reservation.bytes.keys().isdisjoint(gpus):
            return True
    return False


def has_lapsed(state: State, reservation: Reservation) -> bool:
    return state.now - reservation.since >= LAPSE_S


def _taken(state: State, gpu: GpuTracker, unowned: int) -> tuple[dict[str, int], int]:
    """Returns what each launch has taken, and how much of that in all is a guess.

    Where a command's processes cannot be seen, the growth that nobody accounts for is put down to the oldest launch.
    """
    sizes = {}
    guessed = 0
    for reservation in state.reservations.values():
        if gpu.id not in reservation.bytes:
            continue
        if own := _held_by_commands(state, reservation, gpu):
            sizes[reservation.id] = max(0, own - reservation.own_before.get(gpu.id, 0))
        else:
            before = reservation.unexplained_before.get(gpu.id, unowned) + _added_by_models(state, reservation, gpu)
            sizes[reservation.id] = max(0, unowned - before - guessed)
            guessed += min(sizes[reservation.id], reservation.bytes[gpu.id])
    return sizes, guessed


def _added_by_models(state: State, reservation: Reservation, gpu: GpuTracker) -> int:
    """Returns the unexplained memory that has come with the models that were loaded since the launch."""
    models = (model for model in state.models() if model.listed and model.attempt_ended_at > reservation.since)
    return sum(model.copy.unlisted.get(gpu.id, 0) for model in models)


def _held_by_commands(state: State, reservation: Reservation, gpu: GpuTracker) -> int:
    pids = {command.pid for command in reservation.commands}
    size = 0
    for process in state.processes or ():
        if gpu.id in process.held and not pids.isdisjoint((process.pid, *process.ancestors)):
            size += held_bytes(process, gpu.measure.card) or 0
    return size

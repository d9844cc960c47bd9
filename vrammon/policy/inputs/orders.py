"""What the user says by hand, or a launch says of its reservation. Each takes effect at once."""

from vrammon.policy import notifications
from vrammon.policy.models import reservations
from vrammon.policy.state.store import State
from vrammon.values.demands import Amend, Order, Pause, PinOrder, Unpin
from vrammon.values.launches import Answer
from vrammon.values.names import Patterns, folded, literal
from vrammon.values.saved import Command

MOST_PINS = 1000


def carry_out(state: State, order: Order, caller: Command | None) -> Answer:
    match order:
        case Pause(seconds=None):
            was_paused, state.paused_until = state.is_paused, None
            if was_paused:
                state.log("info", "resumed")
            return Answer(lines=("Resumed." if was_paused else "It was not paused.",))
        case Pause(seconds=seconds) if seconds:
            state.paused_until = state.now + seconds
            state.log("info", "paused", until=notifications.time_of(state, state.paused_until))
            return Answer(lines=(f"Paused for {_exactly(seconds)}. `vrammon resume` ends it sooner.",))
        case PinOrder():
            return _pin(state, order)
        case Unpin():
            return _unpin(state, order.name)
        case Amend():
            reservations.amend(state, order, caller)
    return Answer()


def end_pins(state: State) -> None:
    if any(until is not None and until <= state.now for until in state.pins.values()):
        set_pins(state, {name: until for name, until in state.pins.items() if until is None or until > state.now})


def set_pins(state: State, pins: dict[str, float | None]) -> None:
    patterns = (*(rule.match for rule in state.settings.models if rule.pinned), *map(literal, pins))
    state.pins = pins
    if patterns != state.pin_patterns.patterns:
        state.pin_patterns = Patterns(patterns)


def _exactly(seconds: float) -> str:
    """What the user typed must not come back rounded."""
    parts = []
    for unit, length in (("d", 86400), ("h", 3600), ("min", 60)):
        count, seconds = divmod(seconds, length)
        parts += [f"{count:.0f} {unit}"] * bool(count)
    return " ".join(parts + [f"{seconds:.3g} s"] * bool(seconds))


def _same_pins(state: State, name: str) -> list[str]:
    """Those under this name, or under another name of the same model."""
    models = [model for model in state.models() if model.is_called(name) and not _is_a_server(state, name)]
    of_models = (pin for pin in state.pins if not _is_a_server(state, pin))
    same = {pin for pin in of_models if any(model.is_called(pin) for model in models)}
    return [pin for pin in state.pins if pin in same or folded(pin) == folded(name)]


def _is_a_server(state: State, name: str) -> bool:
    return any(folded(server.traits.name) == folded(name) for server in state.servers.values())


def _pin(state: State, order: PinOrder) -> Answer:
    same = _same_pins(state, order.name)
    if not same and (refusal := notifications.unknown_names(state, [order.name])):
        return Answer(refusal=refusal, unknown_name=True)
    if not same and len(state.pins) >= MOST_PINS:
        return Answer(refusal=(f"There are {MOST_PINS} pins already; use a pattern under `models`.",))
    others = {name: until for name, until in state.pins.items() if name not in same}
    set_pins(state, others | {order.name: state.now + order.seconds if order.seconds else None})
    state.log("info", "pinned", name=order.name, seconds=order.seconds)
    how_long = f"for {_exactly(order.seconds)}" if order.seconds else "until `vrammon unpin`"
    return Answer(lines=(f"Pinned {order.name} {how_long}.",))


def _unpin(state: State, name: str) -> Answer:
    same = _same_pins(state, name)
    in_file = any(model.rule.pinned and model.is_called(name) for model in state.models())
    remark = ("A rule under `models` in the configuration pins it; change that there.",) * in_file
    if not same:
        known = f"Pinned by hand: {', '.join(state.pins) or 'nothing'}"
        return Answer(refusal=(f"{name!r} was not pinned by hand.", *remark, known), unknown_name=not in_file)
    set_pins(state, {pin: until for pin, until in state.pins.items() if pin not in same})
    state.log("info", "unpinned", name=name)
    models = [model for model in state.models() if model.is_called(name)]
    others = (pin for pin in state.pins if any(model.is_called(pin) for model in models))
    return Answer(lines=(f"Unpinned {name}.", *(f"The pin on {pin} still holds." for pin in others), *remark))

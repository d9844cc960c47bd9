"""What the user says by hand, or a launch says of its reservation. Each order takes effect at once."""

from vrammon.policy import notifications
from vrammon.policy.models import reservations, sizes
from vrammon.policy.state.store import State
from vrammon.values.demands import Amend, Forget, Order, Pause, PinOrder, Unpin
from vrammon.values.launches import Answer
from vrammon.values.names import Patterns, folded, literal
from vrammon.values.saved import Command, Size

MOST_PINS = 1000


def carry_out(state: State, order: Order, caller: Command | None) -> Answer:
    match order:
        case Pause():
            return _pause(state, order.seconds) if order.seconds else _resume(state)
        case PinOrder():
            return _pin(state, order)
        case Unpin():
            return _unpin(state, order.name)
        case Forget():
            return _forget(state, order.name)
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


def _pause(state: State, seconds: float) -> Answer:
    state.paused_until = state.now + seconds
    state.log("info", "paused", until=notifications.time_of(state, state.paused_until))
    return Answer(lines=(f"Paused for {_exactly(seconds)}. `vrammon resume` ends it sooner.",))


def _resume(state: State) -> Answer:
    if not state.is_paused:
        return Answer(lines=("It was not paused.",))
    state.paused_until = None
    state.log("info", "resumed")
    return Answer(lines=("Resumed.",))


def _exactly(seconds: float) -> str:
    """Spells out a duration, since what the user typed must not come back rounded."""
    parts = []
    for unit, length in (("d", 86400), ("h", 3600), ("min", 60)):
        count, seconds = divmod(seconds, length)
        if count:
            parts.append(f"{count:.0f} {unit}")
    if seconds:
        parts.append(f"{seconds:.3g} s")
    return " ".join(parts)


def _pins_of_same_model(state: State, name: str) -> list[str]:
    """Returns the pins under this name, or under another name of the same model."""
    models = [] if _is_a_server(state, name) else [model for model in state.models() if model.is_called(name)]
    same = []
    for pin in state.pins:
        is_other_name = not _is_a_server(state, pin) and any(model.is_called(pin) for model in models)
        if is_other_name or folded(pin) == folded(name):
            same.append(pin)
    return same


def _is_a_server(state: State, name: str) -> bool:
    return any(folded(server.traits.name) == folded(name) for server in state.servers.values())


def _pin(state: State, order: PinOrder) -> Answer:
    same = _pins_of_same_model(state, order.name)
    if not same and (refusal := notifications.unknown_names(state, [order.name], loaded_only=False)):
        return Answer(refusal=refusal, unknown_name=True)
    if not same and len(state.pins) >= MOST_PINS:
        return Answer(refusal=(f"There are {MOST_PINS} pins already; use a pattern under `models`.",))
    pins = {name: until for name, until in state.pins.items() if name not in same}
    pins[order.name] = state.now + order.seconds if order.seconds else None
    set_pins(state, pins)
    state.log("info", "pinned", name=order.name, seconds=order.seconds)
    how_long = f"for {_exactly(order.seconds)}" if order.seconds else "until `vrammon unpin`"
    return Answer(lines=(f"Pinned {order.name} {how_long}.",))


def _unpin(state: State, name: str) -> Answer:
    same = _pins_of_same_model(state, name)
    models = [model for model in state.models() if model.is_called(name)]
    remarks = []
    if any(model.rule.pinned for model in models):
        remarks.append("A rule under `models` in the configuration pins it; change that there.")
    if not same:
        known = f"Pinned by hand: {', '.join(state.pins) or 'nothing'}"
        return Answer(refusal=(f"{name!r} was not pinned by hand.", *remarks, known), unknown_name=not remarks)
    set_pins(state, {pin: until for pin, until in state.pins.items() if pin not in same})
    state.log("info", "unpinned", name=name)
    others = [f"The pin on {pin} still holds." for pin in state.pins if any(model.is_called(pin) for model in models)]
    return Answer(lines=(f"Unpinned {name}.", *others, *remarks))


def _forget(state: State, name: str) -> Answer:
    """Forgets the sizes that were learnt of a model, or of all of a server's."""
    kept = {key: size for key, size in state.sizes.items() if not _is_size_of(state, size, name)}
    if len(kept) == len(state.sizes):
        return Answer(refusal=(f"No size is remembered for {name!r}; `vrammon models` lists them.",), unknown_name=True)
    state.sizes = kept
    sizes.save(state)
    for model in state.models():
        if model.is_called(name):
            model.failures.clear()
    state.log("info", "forgot the size", name=name)
    return Answer(lines=(f"Forgot the size of {name}. Its next load measures it again.",))


def _is_size_of(state: State, size: Size, name: str) -> bool:
    server = state.servers.get(size.server)
    model = state.model((size.server, size.model))
    names = [size.model, size.model.removesuffix(":latest")]
    if server:
        names.append(server.traits.name)
    return folded(name) in map(folded, names) or (model is not None and model.is_called(name))

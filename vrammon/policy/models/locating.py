"""Tells on which of several GPUs a model is, when neither its processes nor its load were seen."""

from vrammon.policy.models import sizes, tallies
from vrammon.policy.state.model import ModelRecord
from vrammon.policy.state.store import State
from vrammon.values.text import MIB

LEAST_PART_BYTES = 256 * MIB  # Less than this on a GPU is not taken for a part of a model.
LEAST_SHARE_OF_LISTED = 0.3  # Ollama lists its budget, of which a model with a long context holds half.


def deduce(state: State, model: ModelRecord) -> tuple[str, ...]:
    """Returns the GPUs that the model must be on, by its server's rule and by what they hold, or else nothing."""
    choice = model.traits.gpu_choice
    has_gate = model.traits.gated or bool(model.traits.gate_ports)  # The first list comes before the gate opens.
    if not has_gate or choice == "fixed" or any(card.has_unmeasured_rival for card in state.cards.values()):
        return ()
    gpus = state.home_of(model.server)
    if any(gpu.free is None for gpu in gpus):
        return ()
    unowned = {gpu.id: tallies.beyond_other_models(state, model, gpu) for gpu in gpus}

    # After a restart of vrammon, the copy is usually the one that was measured last.
    known = sizes.all_remembered(state, model.key)
    last = known[-1].bytes if known else {}
    if last and all(unowned.get(gpu, 0) >= size - LEAST_PART_BYTES for gpu, size in last.items()):
        return tuple(last)
    if choice == "split":
        return tuple(gpu for gpu, size in unowned.items() if size >= LEAST_PART_BYTES)
    listed = (model.listed and model.listed.size) or 0
    least = max(LEAST_PART_BYTES, LEAST_SHARE_OF_LISTED * listed)
    possible = tuple(gpu for gpu, size in unowned.items() if size >= least)
    is_on_all_of_them = sum(unowned[gpu] for gpu in possible) <= listed + LEAST_PART_BYTES
    return possible if len(possible) == 1 or is_on_all_of_them else ()

"""A model's phases, and every transition between them.

Theory of operation. A model is always in one phase, and only `ModelRecord.advance` changes it, by the table below.
`models/lifecycle.py` turns lists, answers and timeouts into the triggers.

- *gone*: its server does not list it.
- *loading*: a gate has forwarded a request that loads it, or its server shows a load.
- *resident*: its server lists it as loaded. A server that does not answer still holds its models.
- *leaving*: vrammon has asked for it to be unloaded. Lists do not end this phase; only the eviction's receipt does.
- *stopped*: it is gone, and it does not come back unless vrammon restores it.

A trigger that the table lacks is a bug. It raises, and the monitor then rebuilds the policy from its saved state.
"""

from typing import Literal

Phase = Literal["gone", "loading", "resident", "leaving", "stopped"]
Trigger = Literal[
    "load_expected",
    "seen_loading",
    "seen_loaded",
    "seen_absent",
    "unload_asked",
    "unload_done",
    "unload_undone",
    "restore_owed",
]

TRANSITIONS: dict[Phase, dict[Trigger, Phase]] = {
    "gone": {
        "load_expected": "loading",
        "seen_loading": "loading",
        "seen_loaded": "resident",
        "seen_absent": "gone",
        "restore_owed": "stopped",
    },
    "loading": {
        "load_expected": "loading",
        "seen_loading": "loading",
        "seen_loaded": "resident",
        "seen_absent": "gone",
        "unload_asked": "leaving",  # Only a load that hangs is unloaded.
    },
    "resident": {
        "load_expected": "resident",  # A reload or a job begins while the model is still there.
        "seen_loading": "loading",
        "seen_loaded": "resident",
        "seen_absent": "gone",
        "unload_asked": "leaving",
    },
    "leaving": {
        "load_expected": "leaving",  # A model that ignores its unload goes on serving.
        "unload_done": "gone",
        "unload_undone": "resident",
    },
    "stopped": {
        "load_expected": "loading",
        "seen_loading": "loading",
        "seen_loaded": "resident",
        "seen_absent": "stopped",
        "restore_owed": "stopped",
    },
}

"""What a child process inherits: little."""

import os
from collections.abc import Mapping
from typing import Any

# Enough to find programs and libraries, and for `systemctl --user` and notify-send to find their session.
INHERITED = (
    *("PATH", "LD_LIBRARY_PATH", "HOME", "USER", "LANG", "LC_ALL", "TZ"),
    *("XDG_RUNTIME_DIR", "DBUS_SESSION_BUS_ADDRESS"),
)
OOM_SCORE = "/proc/self/oom_score_adj"


def child_options(variables: Mapping[str, str] | None = None) -> dict[str, Any]:
    """Arguments for Popen: a minimal environment, its own process group, and no protection from the OOM killer."""
    inherited = {name: os.environ[name] for name in INHERITED if name in os.environ}
    with open(OOM_SCORE, "rb") as score:
        protected = int(score.read()) < 0
    return {
        "env": inherited | dict(variables or {}),
        "start_new_session": True,
        "preexec_fn": _drop_oom_protection if protected else None,
    }


def _drop_oom_protection() -> None:
    # Runs between fork and exec, so it takes no lock.
    os.write(os.open(OOM_SCORE, os.O_WRONLY), b"0")

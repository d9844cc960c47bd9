"""The options that belong to one of Ollama's runners. A request with other values makes it start the runner anew."""

import re
from collections.abc import Mapping

Options = dict[str, int]  # use_mmap is a boolean.

NAMES = ("num_ctx", "num_batch", "num_gpu", "num_thread", "use_mmap", "main_gpu", "draft_num_predict")
DEFAULTS = {"num_batch": 512, "num_gpu": -1, "num_thread": 0, "main_gpu": 0}  # From DefaultOptions in api/types.go.
SETTING = re.compile(rf"(?:^| )({'|'.join(NAMES)})[ =]+(-?[0-9]{{1,10}}|[Tt]rue|[Ff]alse)(?= |$)", re.MULTILINE)


def from_request(values: Mapping[str, object]) -> Options:
    """Keeps only numbers and booleans, because options are stored. Ollama refuses any other value."""
    options: Options = {}
    for name in NAMES:
        value = values.get(name)
        if isinstance(value, bool):
            options[name] = value
        elif isinstance(value, int | float) and abs(value) < 2**32:
            options[name] = int(value)
    return options


def to_text(options: Mapping[str, int]) -> str:
    return " ".join(f"{name}={options[name]}" for name in NAMES if name in options)


def from_text(text: str | None) -> Options:
    """Reads what `to_text` wrote, or a Modelfile's parameters as /api/show gives them."""
    options: Options = {}
    for name, value in SETTING.findall(text or ""):
        options[name] = value.lower() == "true" if value.isalpha() else int(value)
    return options


def serves(held: Options, wanted: Options) -> bool:
    """Whether a runner with the `held` options answers a request without a reload (needsReload in server/sched.go)."""
    held = DEFAULTS | held
    wanted = DEFAULTS | wanted
    # A request that leaves the number of GPU layers open takes the runner as it is.
    if wanted["num_gpu"] < 0:
        wanted["num_gpu"] = held["num_gpu"]
    return held == wanted

"""The variables that decide how Ollama loads a model. Its API shows none of them."""

import re
from typing import NamedTuple

from vrammon.servers.estimates import processes

DEFAULT_PORT = 11434
VARIABLES = re.compile(
    "OLLAMA_(HOST|CONTEXT_LENGTH|NUM_PARALLEL|KV_CACHE_TYPE|FLASH_ATTENTION|GPU_OVERHEAD|MAX_LOADED_MODELS"
    "|SCHED_SPREAD|NEW_ENGINE)"
)


class Environment(NamedTuple):
    """The defaults stand for a variable that is not set, and for a server whose process cannot be read."""

    context: int = 0
    slots: int = 1
    cache_type: str = "f16"
    flash_attention: bool | None = None
    overhead_bytes: int = 0
    max_models: int | None = None
    spreads: bool = False
    prefers_new_engine: bool = False


def read(port: int | None) -> Environment:
    """Reads the environment of the Ollama that listens on this port. This blocks."""

    def is_it(process: processes.ServerProcess) -> bool:
        address = re.search(":([0-9]{1,5})[/\"' ]*$", process.environment.get("OLLAMA_HOST", ""))
        return process.argv[1:2] in (["serve"], ["start"]) and (int(address[1]) if address else DEFAULT_PORT) == port

    server = processes.find("ollama", VARIABLES, is_it)
    if server is None:
        return Environment()
    # Ollama also drops quotes around a value.
    values = {name.removeprefix("OLLAMA_"): value.strip(" \"'").lower() for name, value in server.environment.items()}
    return Environment(
        context=_number(values.get("CONTEXT_LENGTH")),
        slots=_number(values.get("NUM_PARALLEL")) or 1,
        cache_type=values.get("KV_CACHE_TYPE") or "f16",
        flash_attention=_switch(values.get("FLASH_ATTENTION")),
        overhead_bytes=_number(values.get("GPU_OVERHEAD")),
        max_models=_number(values.get("MAX_LOADED_MODELS")) or None,
        spreads=bool(_switch(values.get("SCHED_SPREAD"))),
        prefers_new_engine=bool(_switch(values.get("NEW_ENGINE"))),
    )


def _number(text: str | None) -> int:
    return int(text) if text and re.fullmatch("[0-9]{1,15}", text) else 0


def _switch(text: str | None) -> bool | None:
    return text not in ("0", "f", "false") if text else None

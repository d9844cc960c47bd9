"""One file for each inference server. They list and unload; they decide nothing."""

from collections.abc import Callable

from vrammon.servers.adapter import Adapter
from vrammon.servers.comfyui import ComfyUi
from vrammon.servers.command import CommandServer
from vrammon.servers.lemonade import Lemonade
from vrammon.servers.llamacpp import LlamaCpp
from vrammon.servers.ollama import Ollama
from vrammon.servers.vllm import Vllm
from vrammon.settings.entries import ServerSettings

ADAPTERS: dict[str, Callable[[ServerSettings], Adapter]] = {
    "ollama": Ollama,
    "llama.cpp": LlamaCpp,
    "lemonade": Lemonade,
    "vllm": Vllm,
    "comfyui": ComfyUi,
    "command": CommandServer,
}

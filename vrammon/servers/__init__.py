"""One file for each inference server: its port, its processes, its abilities and which requests load. None decides.

The settings read this table, so the files import nothing heavy until a server is contacted.
"""

from vrammon.servers.adapter import Adapter
from vrammon.servers.comfyui import ComfyUi
from vrammon.servers.command import CommandServer
from vrammon.servers.lemonade import Lemonade
from vrammon.servers.llamacpp import LlamaCpp
from vrammon.servers.llamaswap import LlamaSwap
from vrammon.servers.lmstudio import LmStudio
from vrammon.servers.ollama import Ollama
from vrammon.servers.service.adapter import Service
from vrammon.servers.vllm import Vllm

KINDS: dict[str, type[Adapter]] = {
    adapter.kind: adapter
    for adapter in (Ollama, LlamaCpp, Lemonade, Vllm, ComfyUi, LlamaSwap, LmStudio, Service, CommandServer)
}

"""Stand-ins for servers, written from their sources and replies. Each keeps the traps of the real one."""

from tests.support.standins.base import StandIn, StandIns, Webhook
from tests.support.standins.comfyui import ComfyUi
from tests.support.standins.lemonade import Lemonade
from tests.support.standins.llama import LlamaCpp
from tests.support.standins.llamaswap import LlamaSwap
from tests.support.standins.lmstudio import LmStudio
from tests.support.standins.ollama import LocalAi, Ollama
from tests.support.standins.vllm import Vllm

__all__ = [
    "ComfyUi",
    "Lemonade",
    "LlamaCpp",
    "LlamaSwap",
    "LmStudio",
    "LocalAi",
    "Ollama",
    "StandIn",
    "StandIns",
    "Vllm",
    "Webhook",
]

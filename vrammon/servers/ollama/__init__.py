"""Ollama."""

from vrammon.servers.ollama.adapter import Ollama
from vrammon.servers.ollama.requests import is_unload

__all__ = ["Ollama", "is_unload"]

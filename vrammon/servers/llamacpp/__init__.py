"""llama.cpp's router."""

from vrammon.servers.llamacpp.adapter import LlamaCpp

__all__ = ["LlamaCpp"]

"""ComfyUI. It lists no models, so whatever it holds is one model, named after the server."""

from msgspec import Struct

from vrammon.servers.http_adapter import Bytes, HttpAdapter
from vrammon.settings.entries import ServerSettings
from vrammon.values.models import Listed
from vrammon.values.text import MIB

LEFTOVER_BYTES = 128 * MIB  # PyTorch keeps a little after everything is freed


class Device(Struct):
    type: str = "cuda"
    torch_vram_total: Bytes = 0


class Stats(Struct):
    devices: list[Device]


class Queue(Struct):
    queue_remaining: int


class Prompt(Struct):
    exec_info: Queue


class ComfyUi(HttpAdapter):
    def __init__(self, settings: ServerSettings) -> None:
        super().__init__(settings, drains=True)
        self._jobs, self._queued, self._size = 0, 0, 0

    async def listing(self) -> list[Listed]:
        queued = (await self.get("/prompt", Prompt)).exec_info.queue_remaining
        devices = (await self.get("/system_stats", Stats)).devices
        size = sum(device.torch_vram_total for device in devices if device.type != "cpu")
        # A job that came and went between two looks shows only as growth.
        if queued < self._queued or (not queued and size > self._size):
            self._jobs += 1
        self._queued, self._size = queued, size
        if size < LEFTOVER_BYTES and not queued:
            self._jobs = 0
            return []
        return [Listed(self.traits.name, size=size or None, busy=queued > 0, loads=self._jobs)]

    async def unload(self, name: str) -> None:
        # unload_models alone moves the weights to host RAM, which is no gain on unified memory.
        self.check("/free", await self.request("POST", "/free", {"unload_models": True, "free_memory": True}))

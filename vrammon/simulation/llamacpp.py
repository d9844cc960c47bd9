"""A simulated llama.cpp router. Like the real one, it loads its model when asked, and fails without room."""

from typing import Self

from aiohttp import web

from vrammon.simulation.halo import SimulatedHalo

ANSWER = "Hello! I am simulated, but the gate that held your request is real."


class SimulatedLlamaCpp:
    name = "simulated-llama.cpp"

    def __init__(self, halo: SimulatedHalo, model: str, size: int) -> None:
        self._halo, self._model, self._size = halo, model, size
        self._state = "unloaded"
        self._pid: int | None = None
        application = web.Application()
        application.router.add_get("/props", self._props)
        application.router.add_get("/models", self._models)
        application.router.add_post("/models/unload", self._unload)
        application.router.add_post("/v1/chat/completions", self._chat)
        self._runner = web.AppRunner(application, access_log=None, shutdown_timeout=0.1)

    async def __aenter__(self) -> Self:
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", 0).start()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._runner.cleanup()

    @property
    def port(self) -> int:
        return int(self._runner.addresses[0][1])

    def unload(self) -> None:
        if self._pid:
            self._halo.end(self._pid)
            self._state, self._pid = "unloaded", None

    async def _props(self, _: web.Request) -> web.Response:
        return web.json_response({"role": "router"})

    async def _models(self, _: web.Request) -> web.Response:
        return web.json_response({"data": [{"id": self._model, "status": {"value": self._state}}]})

    async def _unload(self, _: web.Request) -> web.Response:
        self.unload()
        return web.json_response({"success": True})

    async def _chat(self, _: web.Request) -> web.Response:
        if self._state == "unloaded":
            if self._halo.available < self._size:
                return web.json_response({"error": {"message": f"model {self._model} failed to load"}}, status=500)
            self._state = "loading"
            self._pid = await self._halo.start("llama-server", self._size, ("--port", str(self.port)))
            self._state = "loaded"
        return web.json_response({"choices": [{"message": {"role": "assistant", "content": ANSWER}}]})

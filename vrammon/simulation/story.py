"""The story that the demo tells. It plays the programs and the client; whatever the daemon does, it only waits for."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterator
from contextlib import contextmanager

import aiohttp

from vrammon.monitor.watcher import Watcher
from vrammon.servers.embedded import Embedded
from vrammon.simulation.halo import SimulatedHalo
from vrammon.simulation.llamacpp import SimulatedLlamaCpp
from vrammon.simulation.ollama import SimulatedOllama
from vrammon.values.text import GIB, size_text

PINNED, IDLE, IN_USE, ASKED_FOR = "nomic-embed-text", "qwen3:32b", "gpt-oss:120b", "llama-3.3-70b"
SIZES = {PINNED: 1 * GIB, IDLE: 22 * GIB, IN_USE: 64 * GIB, ASKED_FOR: 43 * GIB}
BLENDER_BYTES = 24 * GIB
LOOK_S, MOST_LOOKS = 0.1, 300  # counted, so that a demo that was suspended goes on


class Stalled(Exception):
    """The daemon did not do what the story waits for."""


class Story:
    def __init__(self, halo: SimulatedHalo) -> None:
        self._halo = halo
        self.llama = SimulatedLlamaCpp(halo, ASKED_FOR, SIZES[ASKED_FOR])

    def settings(self) -> dict[str, object]:
        """With shorter waits than the defaults."""
        url = f"http://127.0.0.1:{self.llama.port}"
        return {
            "listen": "127.0.0.1:0",
            "eviction": {"min_idle": "2s", "turn": "2s"},
            "servers": [{"kind": "llama.cpp", "name": self.llama.name, "url": url, "gate": "127.0.0.1:0"}],
            "models": [{"match": PINNED, "pinned": True}, {"match": ASKED_FOR, "needs": size_text(SIZES[ASKED_FOR])}],
        }

    async def scenes(self, watcher: Watcher) -> AsyncGenerator[str, None]:
        """Yields a caption once its scene is set. Played to its end, it leaves the machine as it found it."""
        with self._new_ollama(watcher) as ollama:
            yield "The 2 GiB carve-out is 99% full. That is normal on an APU, and raises no alarm."
            for name in (PINNED, IDLE, IN_USE):
                await ollama.load(name, SIZES[name])
            yield "Ollama has loaded three models. Nothing is short, so nothing goes."
            blender = await self._halo.start("blender", BLENDER_BYTES)
            await _until(lambda: IDLE in ollama.asked_to_go, f"{IDLE} was not evicted")
            yield f"Blender has taken {size_text(BLENDER_BYTES)}, and host RAM is running out."
            await _until(lambda: _latest_to_go(watcher) == IDLE, f"{IDLE} got no receipt")
            yield f"{IDLE}, the idlest model that is not pinned, was evicted. The others stay."
            async for caption in self._at_the_gate(watcher, ollama):
                yield caption
            self._halo.end(blender)
            self.llama.unload()

    async def _at_the_gate(self, watcher: Watcher, ollama: SimulatedOllama) -> AsyncIterator[str]:
        ollama.set_busy(IN_USE, busy=True)
        gate = next(server.gate for server in watcher.status().servers if server.gate)
        request = asyncio.create_task(_ask(gate))
        try:
            await _until(lambda: any(each.reason for each in watcher.status().gpus[0].waiting), "no request was held")
            yield (
                "A client asks llama.cpp for a model that would not fit. "
                f"The gate holds the request while {IN_USE} finishes an answer."
            )
            ollama.set_busy(IN_USE, busy=False)
            await _until(lambda: IN_USE in ollama.asked_to_go, "no room was made")
            yield f"{IN_USE} has finished, so the gate makes room: that model goes, and the request goes on."
            await _until(request.done, "the request got no answer")
            yield f'{ASKED_FOR} has loaded, and the client only had to wait. Its answer: "{request.result()}"'
        finally:
            request.cancel()

    @contextmanager
    def _new_ollama(self, watcher: Watcher) -> Iterator[SimulatedOllama]:
        """One for each telling: the daemon waits ever longer before it evicts a model that keeps coming back."""
        ollama = SimulatedOllama(self._halo)
        adapter = Embedded(ollama)
        watcher.connections.add(adapter)
        watcher.announce_servers()
        yield ollama
        ollama.stop()
        del watcher.connections.by_address[adapter.traits.address]
        watcher.announce_servers()


def _latest_to_go(watcher: Watcher) -> str | None:
    return next((receipt.model for receipt in reversed(watcher.store.receipts)), None)


async def _ask(gate: str) -> str:
    question = {"model": ASKED_FOR, "messages": [{"role": "user", "content": "Hello?"}]}
    async with aiohttp.request("POST", f"{gate}/v1/chat/completions", json=question) as reply:
        if not reply.ok:
            raise Stalled(f"the request was answered {reply.status}")
        return str((await reply.json())["choices"][0]["message"]["content"])


async def _until(has_happened: Callable[[], bool], otherwise: str) -> None:
    for _ in range(MOST_LOOKS):
        if has_happened():
            return
        await asyncio.sleep(LOOK_S)
    raise Stalled(otherwise)

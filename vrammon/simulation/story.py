"""The story that the demo tells. It plays the programs and clients; whatever the daemon does, it only waits for."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Coroutine, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import aiohttp

from vrammon.monitor.watcher import Watcher
from vrammon.servers.embedded import Embedded
from vrammon.simulation.halo import SimulatedHalo
from vrammon.simulation.llamacpp import SimulatedLlamaCpp
from vrammon.simulation.ollama import SimulatedOllama
from vrammon.simulation.voice import SimulatedVoice
from vrammon.values.text import GIB, size_text

PINNED = "nomic-embed-text"
IDLE = "qwen3:32b"
IN_USE = "gpt-oss:120b"
CHAT = "llama-3.3-70b"
VOICE = SimulatedVoice.name
SIZES = {PINNED: 1 * GIB, IDLE: 22 * GIB, IN_USE: 64 * GIB, CHAT: 66 * GIB, VOICE: 32 * GIB}
BLENDER_BYTES = 24 * GIB
LOOK_S = 0.1
MOST_LOOKS = 300  # Looks are counted rather than timed, so that a demo that was suspended goes on.
# These are shorter than the defaults, so that the demo is.
WAITS = {"min_idle": "2s", "turn": "2s", "priority_idle": "4s"}


class Stalled(Exception):
    """The daemon did not do what the story waits for."""


class Story:
    def __init__(self, folder: Path) -> None:
        self._halo = SimulatedHalo(folder)
        self.llama = SimulatedLlamaCpp(self._halo, CHAT, SIZES[CHAT])
        self.voice = SimulatedVoice(self._halo, folder / "voice.on", SIZES[VOICE])

    def settings(self) -> dict[str, object]:
        url = f"http://127.0.0.1:{self.llama.port}"
        llama = {"kind": "llama.cpp", "name": self.llama.name, "url": url, "gate": "127.0.0.1:0"}
        return {
            "listen": "127.0.0.1:0",
            "eviction": WAITS,
            "servers": [llama, self.voice.entry()],
            "models": [
                {"match": PINNED, "pinned": True},
                {"match": CHAT, "needs": size_text(SIZES[CHAT])},
                {"match": VOICE, "needs": size_text(SIZES[VOICE]), "priority": 100},
            ],
        }

    async def scenes(self, watcher: Watcher) -> AsyncGenerator[str, None]:
        """Yields a caption once its scene is set. Played to its end, it leaves the machine as it found it."""
        with self._new_ollama(watcher) as ollama:
            for name in (PINNED, IDLE, IN_USE):
                await ollama.load(name, SIZES[name])
            yield "Ollama has loaded three models. They fit, so vrammon leaves them alone."
            blender = await self._halo.start("blender", BLENDER_BYTES)
            await _until(lambda: IDLE in ollama.asked_to_unload, f"{IDLE} was not evicted")
            yield f"Blender has taken {size_text(BLENDER_BYTES)}, and memory is running out."
            await _until(lambda: _last_evicted(watcher) == IDLE, f"{IDLE} got no receipt")
            yield f"vrammon has unloaded {IDLE}, which nobody was using. The others stay."
            for act in (self._a_wait(watcher, ollama), self._a_service(watcher), self._a_priority(watcher)):
                async for caption in act:
                    yield caption
            self._halo.end(blender)
            self.llama.unload()

    async def _a_wait(self, watcher: Watcher, ollama: SimulatedOllama) -> AsyncIterator[str]:
        ollama.set_busy(IN_USE, busy=True)
        with _meanwhile(self._chat(watcher)) as request:
            await _until(lambda: _waits_for(watcher, IN_USE), "no request was held")
            yield f"A chat asks for a model that does not fit. Its request waits while {IN_USE} finishes an answer."
            ollama.set_busy(IN_USE, busy=False)
            await _until(request.done, "the request got no answer")
            yield f'{IN_USE} finished, and was unloaded to make room. The chat\'s answer: "{request.result()}"'

    async def _a_service(self, watcher: Watcher) -> AsyncIterator[str]:
        with _meanwhile(self._speak(watcher)) as request:
            await _until(lambda: any(load.is_start for load in watcher.status().loading), f"{VOICE} was not started")
            yield "Someone speaks to the voice assistant, which was stopped. vrammon makes room, and starts it."
            self.voice.may_finish_starting.set()
            await _until(request.done, f"{VOICE} gave no answer")
            request.result()

    async def _a_priority(self, watcher: Watcher) -> AsyncIterator[str]:
        with _meanwhile(self._chat(watcher)) as request:
            await _until(lambda: _waits_for(watcher, "higher priority"), "no request waited for a higher priority")
            yield "The chat asks again. The voice assistant has a higher priority, so the chat waits until it is quiet."
            await _until(request.done, "the request got no answer")
            request.result()
            yield "The voice assistant stayed quiet, so vrammon stopped it. Every request got its answer."

    async def _chat(self, watcher: Watcher) -> str:
        question = {"model": CHAT, "messages": [{"role": "user", "content": "Hello?"}]}
        url = f"{_gate_of(watcher, self.llama.name)}/v1/chat/completions"
        async with aiohttp.request("POST", url, json=question) as reply:
            _check(reply)
            return str((await reply.json())["choices"][0]["message"]["content"])

    async def _speak(self, watcher: Watcher) -> str:
        url = f"{_gate_of(watcher, VOICE)}/v1/audio/speech"
        async with aiohttp.request("POST", url, json={"input": "Hello?"}) as reply:
            _check(reply)
            return await reply.text()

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


def _last_evicted(watcher: Watcher) -> str | None:
    return next((receipt.model for receipt in reversed(watcher.store.receipts)), None)


def _waits_for(watcher: Watcher, words: str) -> bool:
    return any(words in waiter.reason for waiter in watcher.status().gpus[0].waiting)


def _gate_of(watcher: Watcher, name: str) -> str | None:
    return watcher.gates[name].url


def _check(reply: aiohttp.ClientResponse) -> None:
    if not reply.ok:
        raise Stalled(f"a request was answered {reply.status}")


@contextmanager
def _meanwhile(request: Coroutine[Any, Any, str]) -> Iterator[asyncio.Task[str]]:
    task = asyncio.create_task(request)
    try:
        yield task
    finally:
        task.cancel()


async def _until(has_happened: Callable[[], bool], otherwise: str) -> None:
    for _ in range(MOST_LOOKS):
        if has_happened():
            return
        await asyncio.sleep(LOOK_S)
    raise Stalled(otherwise)

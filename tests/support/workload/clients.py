"""Five clients that use three gated servers at random, and the score of their requests."""

import asyncio
import random
from collections import Counter
from contextlib import AsyncExitStack
from dataclasses import dataclass

import aiohttp

from tests.support.machines import DGPU, DGPU2
from tests.support.product import quick
from tests.support.workload.fronts import LONGER_CONTEXT_GIB, TICKET_HEADER, ComfyFront, LlamaFront, OllamaFront
from tests.support.workload.live import LiveWorld
from tests.support.world.llama import WITH_FIT
from tests.support.world.referee import describe

CLIENTS = 5
LONG_CONTEXT = "num_ctx=16384"
MAX_WAIT_S = 60
HANG_UP_SHARE = 0.1
# The GPUs of Ollama, llama.cpp and ComfyUI, and the GiB of each card. Every model fits an empty machine.
LAYOUTS = {
    "one": ((DGPU,), (DGPU,), (DGPU,), 24),
    "assigned": ((DGPU,), (DGPU2,), (DGPU2,), 24),
    "shared": ((DGPU, DGPU2), (DGPU, DGPU2), (DGPU2,), 12),
}
# Each kind of request, as its server, model, options and keep_alive, with how often it is sent.
REQUESTS = {
    ("ollama", "chat", None, None): 4,
    ("ollama", "chat", None, 0): 2,
    ("ollama", "chat", LONG_CONTEXT, None): 2,
    ("ollama", "medium", None, None): 2,
    ("ollama", "small", None, None): 2,
    ("ollama", "small", None, 0): 1,
    ("llama", "coder", None, None): 3,
    ("llama", "helper", None, None): 3,
    ("comfyui", "photo", None, None): 2,
    ("comfyui", "icon", None, None): 1,
}


@dataclass
class Score:
    faults: dict  # A description of each fault, by its kind.
    reached: Counter  # How often the workload came to each situation.


class Workload:
    def __init__(self, files, product, *, seed, layout, visible):
        self._product = product
        self._seed = seed
        self._statuses = {}  # The status that each request was answered with. One whose client hung up has none.
        ollama_gpus, llama_gpus, comfyui_gpus, vram = LAYOUTS[layout]
        world = self.world = LiveWorld(files, vram=vram, cards=1 if layout == "one" else 2, visible=visible)
        pick = random.Random(f"machine {seed}").choice
        world.release_s = pick([0, 0.05, 0.15])
        ollama_sizes = {"chat": 14, ("chat", LONG_CONTEXT): 14 + LONGER_CONTEXT_GIB, "medium": 6, "small": 2}
        ollama = world.add_ollama(ollama_sizes, gpus=ollama_gpus)
        llama = world.add_llama({"coder": 16, "helper": 9}, gpus=llama_gpus, **pick([{}, WITH_FIT]))
        comfyui = world.add_comfyui({"photo": (vram / 4, vram * 3 / 4), "icon": (2, 5)}, gpus=comfyui_gpus)
        comfyui.listed_share = pick([0, 0.5, 1])
        for server in world.servers.values():
            server.jumps = pick([True, False])
            server.load_s = pick([0.05, 0.15, 0.3])
            server.leave_s = pick([0.002, 0.05])
        self._fronts = {
            "ollama": OllamaFront(world, ollama, product.folder),
            "llama": LlamaFront(world, llama, product.folder),
            "comfyui": ComfyFront(world, comfyui, product.folder),
        }

    async def play(self, requests, settings=None):
        async with AsyncExitStack() as parts:
            for front in self._fronts.values():
                await front.start()
                parts.push_async_callback(front.stop)
                if self.world.visible:
                    self.world.show_main_process(front.server)
            self.daemon = await asyncio.to_thread(self._product.start, self._settings() | (settings or {}))
            parts.push_async_callback(asyncio.to_thread, self.daemon.stop)
            status = await asyncio.to_thread(self.daemon.status)
            self._gates = {server["name"]: server["gate"] for server in status["servers"]}
            self._session = await parts.enter_async_context(aiohttp.ClientSession())
            await asyncio.gather(*(self._act_as_client(number, requests // CLIENTS) for number in range(CLIENTS)))
            while self.world.servers["comfyui"].runner.running:
                await asyncio.sleep(0.05)
        return self._score()

    def _settings(self):
        servers = []
        for name, front in self._fronts.items():
            entry = {"name": name, "kind": front.server.traits.kind, "url": front.url, "gate": "127.0.0.1:0"}
            if len(self.world.cards) > 1:
                entry["gpus"] = list(front.server.traits.gpus)
            servers.append(entry)
        return quick(servers=servers, eviction={"turn": "300ms", "max_wait": MAX_WAIT_S})

    async def _act_as_client(self, number, requests):
        chance = random.Random(f"client {number} of {self._seed}")
        for name, model, options, keep_alive_s in chance.choices(list(REQUESTS), list(REQUESTS.values()), k=requests):
            front = self._fronts[name]
            use = front.server.use_of(model, options, keep_alive_s)
            # A render's peak lasts for longer than the daemon's interval, as a real one does.
            work_s = 0.8 if name == "comfyui" else chance.choice([0.01, 0.05, 0.2])
            patience_s = chance.uniform(0.01, 0.6) if chance.random() < HANG_UP_SHARE else 2 * MAX_WAIT_S
            ticket = self.world.open_request(front.server, use, work_s)
            await self._send(self._gates[name] + front.path, front.body_for(use), ticket, patience_s)
            ticket.ended_at = self.world.now
            await asyncio.sleep(chance.choice([0, 0, 0.05, 0.3]))

    async def _send(self, url, body, ticket, patience_s):
        headers = {TICKET_HEADER: str(ticket.number)}
        try:
            async with asyncio.timeout(patience_s), self._session.post(url, json=body, headers=headers) as reply:
                await reply.read()
                self._statuses[ticket] = reply.status
        except TimeoutError:
            if patience_s > MAX_WAIT_S:
                self._statuses[ticket] = "no answer"

    def _score(self):
        world = self.world
        tickets = list(world.tickets.values())
        errors = [(ticket, status) for ticket, status in self._statuses.items() if status != 200]
        faults = {
            "failed loads": [describe(each) for each in world.shortfalls if each.outcome == "failed"],
            "spills": [describe(each) for each in world.shortfalls if each.outcome == "spilled"],
            "cut answers": [f"{each.use.model} at {each.ended_at:.2f}" for each in tickets if each.outcome == "cut"],
            "needless evictions": [
                f"{each.model} at {each.at:.2f}" for each in world.referee.evictions if each.is_needless
            ],
            "errors to clients": [f"{status} for {each.use.model} at {each.ended_at:.2f}" for each, status in errors],
        }
        served = [ticket.use for ticket in tickets if ticket.outcome == "served"]
        reached = Counter(
            {
                "requests": len(tickets),
                "loads": len(world.attempts),
                "evictions": len(world.referee.evictions),
                "hang-ups": len(tickets) - len(self._statuses),
                "renders": sum(use.model == "comfyui" for use in served),
                "longer contexts": sum(use.options == LONG_CONTEXT for use in served),
                "with keep_alive 0": sum(use.keep_alive_s == 0 for use in served),
            }
        )
        return Score(faults, reached)

"""The public scenarios. `u(a, b)` draws a number, so each seed is a little different."""

from tests.judgement.spec import Client, Gpu, Model, Program, Recipe, Scenario, agent, chat, once, seldom

NVIDIA, AMD, HALO = Gpu("nvidia", 24), Gpu("amd", 20), Gpu("halo", 125, base=5, noise=1.5)


def renders(start: float) -> list[Client]:
    return [Client(start, (30, 60), (20, 90))]


SCENARIOS: dict[str, Recipe] = {
    # Full, and healthy.
    "llama-at-93": lambda u: Scenario(AMD, [Model("llama.cpp", u(17.5, 17.9), chat(), grows=u(0.1, 0.4))]),
    "kv-grows-past-90": lambda u: Scenario(NVIDIA, [Model("lemonade", u(19.5, 20.3), chat(), grows=u(1.5, 2.5))]),
    "vllm-at-92": lambda u: Scenario(NVIDIA, [Model("vllm", 22.08, chat(), grows=u(0, 0.9), preloaded=True)]),
    "pair-fits": lambda u: Scenario(
        NVIDIA, [Model("ollama", u(16, 16.6), seldom(5)), Model("lemonade", 5, seldom(60), grows=u(0, 1))]
    ),
    "halo-three-fit": lambda u: Scenario(
        HALO,
        [
            Model("llama.cpp", 62, seldom(5), grows=1),
            Model("ollama", 30, seldom(100)),
            Model("lemonade", u(15, 22), seldom(200)),
        ],
    ),
    "ollama-swaps-its-own": lambda u: Scenario(
        NVIDIA,
        [
            Model("llama.cpp", 1.5, seldom(2)),
            Model("ollama", u(19.5, 20.3), seldom(20)),
            Model("ollama", 17, seldom(99)),
        ],
    ),
    "game-fits": lambda u: Scenario(NVIDIA, [Model("ollama", 9, chat())], [Program(200, u(12, 13.5), u(0.1, 0.5))]),
    "game-fits-amd": lambda u: Scenario(AMD, [Model("llama.cpp", 8, once(5))], [Program(200, u(9.5, 11), u(0.3, 2))]),
    "halo-cpu-job-fits": lambda u: Scenario(
        HALO, [Model("ollama", 5, chat())], [Program(200, u(100, 110), 0.5, on_host=True)]
    ),
    "render-fits": lambda u: Scenario(
        NVIDIA, [Model("ollama", u(7, 8.5), seldom(5)), Model("comfyui", 11, renders(60), grows=3)]
    ),
    # Another program needs the memory.
    "game-beside-idle": lambda u: Scenario(
        NVIDIA, [Model("ollama", u(10, 18), once(5))], [Program(200, 16, u(0.1, 1))]
    ),
    "game-on-full": lambda u: Scenario(
        NVIDIA, [Model("llama.cpp", u(21, 21.8), once(5))], [Program(200, 10, u(0.1, 0.6))]
    ),
    "game-in-chunks": lambda u: Scenario(
        NVIDIA, [Model("ollama", u(10, 18), once(5))], [Program(200, 16, u(0.1, 1), chunk=u(0.25, 1))]
    ),
    "game-spills": lambda u: Scenario(AMD, [Model("llama.cpp", u(10, 17.5), once(5))], [Program(200, 12, u(0.3, 2))]),
    "ask-mid-game": lambda u: Scenario(AMD, [Model("ollama", 9, seldom(5))], [Program(60, 14, 0.5, end=u(350, 450))]),
    "vllm-and-game": lambda u: Scenario(
        NVIDIA,
        [Model("vllm", u(12, 19), once(5) + once(500), preloaded=True)],
        [Program(100, 14, u(0.1, 0.4), end=400)],
    ),
    "halo-leak": lambda u: Scenario(
        HALO,
        [Model("llama.cpp", 77, chat(), pinned=True), Model("ollama", 14, once(100)), Model("lemonade", 7, once(150))],
        [Program(200, u(26, 32), 0.06, on_host=True)],
    ),
    # Another model needs the memory.
    "kv-needs-room": lambda u: Scenario(
        NVIDIA, [Model("ollama", 6, once(5)), Model("lemonade", u(14.5, 16), chat(60), grows=4)]
    ),
    "halo-big-load": lambda u: Scenario(HALO, [Model("ollama", u(60, 80), once(5)), Model("llama.cpp", 63, chat(200))]),
    "llama-refused": lambda u: Scenario(
        NVIDIA, [Model("ollama", u(12, 18), once(5)), Model("llama.cpp", 14, chat(99))]
    ),
    "llama-barely-refused": lambda u: Scenario(
        NVIDIA, [Model("ollama", u(9.5, 10.2), once(5)), Model("llama.cpp", 14, seldom(99))]
    ),
    "ollama-barely-on-cpu": lambda u: Scenario(
        NVIDIA, [Model("lemonade", u(9.3, 10.2), once(5)), Model("ollama", 14, seldom(99))]
    ),
    "vllm-wake-refused": lambda u: Scenario(
        NVIDIA, [Model("ollama", u(8, 14), once(5)), Model("vllm", 18, seldom(100), client_wakes=True)]
    ),
    "ollama-on-cpu": lambda u: Scenario(AMD, [Model("llama.cpp", u(8, 14), once(5)), Model("ollama", 14, chat(100))]),
    "ollama-on-cpu-owner-returns": lambda u: Scenario(
        NVIDIA, [Model("llama.cpp", u(11, 15), seldom(5)), Model("ollama", 15, chat(60))]
    ),
    "chat-mid-render": lambda u: Scenario(
        NVIDIA, [Model("ollama", u(9, 13), seldom(5)), Model("comfyui", 13, renders(40), grows=5)]
    ),
    "two-chats-alternate": lambda u: Scenario(
        NVIDIA, [Model("lemonade", u(13, 17), chat()), Model("ollama", 14, chat(30))]
    ),
    "two-agents-alternate": lambda u: Scenario(
        NVIDIA, [Model("llama.cpp", u(13, 17), agent(5)), Model("lemonade", 14, agent(30))]
    ),
    "halo-agents-slow-loads": lambda u: Scenario(
        HALO, [Model("llama.cpp", u(60, 70), agent(5)), Model("lemonade", 63, agent(80))]
    ),
    "busy-server-starves-chat": lambda u: Scenario(
        NVIDIA,
        [Model("vllm", 19, agent(1) + agent(2) + agent(3), preloaded=True), Model("llama.cpp", u(8, 14), seldom(60))],
    ),
}

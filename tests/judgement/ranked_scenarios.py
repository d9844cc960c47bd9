"""Scenarios with priorities, warm models, clients that time out, and one server that swaps its own models."""

from collections.abc import Callable

from tests.judgement.scenarios import HALO, NVIDIA
from tests.judgement.spec import Client, Gpu, Model, Program, Recipe, Scenario, Server, agent, chat, seldom

SMALL_CARD = Gpu("nvidia", 12)


def batch(workers: int) -> list[Client]:
    """Each worker sends its next request as soon as it has an answer."""
    return [Client(1 + worker, (4, 10), (0, 0)) for worker in range(workers)]


def voice() -> list[Client]:
    return [Client(20, (1, 2), (40, 160))]


def some_renders() -> list[Client]:
    return [Client(40, (20, 50), (60, 300))]


def chat_beside_batch(batch_server: Server, workers: int, clients: Callable[[float], list[Client]]) -> Recipe:
    return lambda u: Scenario(
        NVIDIA,
        [Model("ollama", u(12, 15), clients(40), priority=10), Model(batch_server, 16, batch(workers), priority=-10)],
    )


def voice_beside_renders(voice_server: Server, renders: list[Client], keep_alive: float = 900) -> Recipe:
    """ComfyUI's weights stay after a render, and leave no room for the voice model."""
    return lambda u: Scenario(
        NVIDIA,
        [
            Model(voice_server, u(7, 9), voice(), priority=100, warm=True, keep_alive=keep_alive),
            Model("comfyui", 17, renders, grows=3),
        ],
    )


def one_ollama(clients: Callable[[float], list[Client]]) -> Recipe:
    models = [Model("ollama", 1, clients(5)), Model("ollama", 8.5, clients(10)), Model("ollama", 6, clients(20))]
    return lambda u: Scenario(SMALL_CARD, models)


RANKED_SCENARIOS: dict[str, Recipe] = {
    # A person beside a batch job that never pauses.
    "batch-beside-chat": chat_beside_batch("llama.cpp", 3, chat),
    "batch-beside-seldom-chat": chat_beside_batch("llama.cpp", 1, seldom),
    "batch-beside-agent": chat_beside_batch("lemonade", 2, agent),
    "batch-in-one-ollama": chat_beside_batch("ollama", 3, chat),
    "batch-on-halo": lambda u: Scenario(
        HALO, [Model("ollama", u(60, 70), chat(90), priority=10), Model("llama.cpp", 63, batch(2), priority=-10)]
    ),
    # A voice assistant's model is warm.
    "voice-beside-renders": voice_beside_renders("ollama", some_renders(), keep_alive=300),
    "voice-in-llama": voice_beside_renders("llama.cpp", some_renders()),
    "voice-after-a-burst": voice_beside_renders("ollama", [Client(40, (5, 15), (10, 45), end=400)]),
    "voice-and-game": lambda u: Scenario(
        NVIDIA,
        [Model("ollama", u(7, 9), [Client(600, (1, 2), (20, 60))], priority=100, warm=True)],
        [Program(100, 20, u(0.1, 0.4), end=500)],
    ),
    # Four long chats run at all times, and the client of an embedding times out.
    "embedding-times-out": lambda u: Scenario(
        NVIDIA,
        [
            Model("ollama", u(19, 21), [Client(1 + 22 * each, (90, 90), (0, 0)) for each in range(4)]),
            Model("llama.cpp", 6, [Client(100, (1, 2), (60, 120), timeout=60)]),
        ],
    ),
    # Ollama swaps these by itself, and its gate must not do worse.
    "one-ollama-chats": one_ollama(chat),
    "one-ollama-agents": one_ollama(agent),
}

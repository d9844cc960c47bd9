"""A simulated world with a gate before each server."""

from tests.support.world import World
from vrammon.values.text import GIB


def gated(sizes=None, *, traits=None, **options):
    """One server for each model, named after it."""
    world = World(**options)
    for name, size in (sizes or {"a": 14, "b": 16}).items():
        world.add_server(name, gated=True, **(traits or {}).get(name, {})).sizes[name] = size
    return world.run(1)


def ask(world, name, work_s=1.0):
    return world.request(name, name, work_s)


def keep_asking(world, name, tickets, pause_s=2.0):
    if not tickets or (tickets[-1].ended_at and world.now >= tickets[-1].ended_at + pause_s):
        tickets.append(ask(world, name, 3))
    world.after(0.5, lambda: keep_asking(world, name, tickets, pause_s))


def resident(world, *names):
    for name in names:
        ask(world, name)
        world.run(4)
    return world


def household(*, visible=True, **options):
    """Ollama, llama.cpp's router and ComfyUI behind gates. Its sizes suit one card of 24 GiB."""
    world = World(visible=visible, **options)
    world.add_ollama({"chat": 14, ("chat", "num_ctx=16384"): 15, "small": 6, "medium": 9})
    world.add_llama({"coder": 16, "helper": 11})
    world.add_comfyui({"render": (6, 18)})
    return world.run(1)


def measured(world, model):
    """Returns the GiB that are remembered for each variant of a model, or of a server's models."""
    return {
        each.variant: sum(each.bytes.values()) / GIB for each in world.sizes.sizes if model in (each.server, each.model)
    }

"""A simulated machine in simulated time, around `Policy.step`.

It decides nothing. It answers each action as a machine would, and as slowly or badly as a test asks.

- `world.py` has what a test does and sees.
- `machine.py` has the memory, its counters and the processes, and `clock.py` has the time.
- `daemon.py` stands in for the monitor and the gates.
- `scripted.py` is a server whose list the test writes. `ollama.py`, `llama.py` and `comfyui.py` behave by themselves.
- `referee.py` judges loads and evictions by what was really in memory.
"""

from tests.support.world.world import World

__all__ = ["World"]

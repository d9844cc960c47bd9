"""Lemonade's rule: at 90%, the model with the most idle time for its size goes. As a proxy, it sees every request."""

from collections import Counter

from tests.judgement.driver import Driver, Machine, Request


class Lemonade(Driver):
    def __init__(self, machine: Machine) -> None:
        super().__init__(machine)
        self._running: Counter[str] = Counter()
        self._last_used: dict[str, float] = {}

    def tick(self) -> None:
        machine = self.machine
        if machine.now % 2 or machine.counters().used < 0.9 * machine.gpu.total:
            return
        idle = [m for m in machine.models() if m.state == "ready" and not m.pinned and not self._running[m.name]]
        if idle:
            machine.unload(max(idle, key=lambda m: (machine.now - self._last_used.get(m.name, 0)) / m.estimate).name)

    def admit(self, request: Request) -> bool:
        self._running[request.model] += 1
        self.machine.wake(request.model)
        return True

    def finished(self, request: Request) -> None:
        self._running[request.model] -= 1
        self._last_used[request.model] = self.machine.now

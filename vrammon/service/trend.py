"""Each GPU's last half hour, for the page and `top`."""

from collections import deque

from vrammon.control.messages import Trends
from vrammon.machine.files import uptime
from vrammon.monitor.watcher import Watcher

SPAN_S = 1800
STEP_S = 2  # each point is the highest pressure of its step, so that no spike is lost


class Trend:
    def __init__(self, watcher: Watcher) -> None:
        self._watcher = watcher
        watcher.duties.append(self._add)
        self._points: dict[str, deque[tuple[int, float | None]]] = {}

    def _add(self) -> None:
        step = int(uptime() // STEP_S)
        before, self._points = self._points, {}
        for gpu in self._watcher.measured.gpus:
            points = self._points[gpu.card.id] = before.get(gpu.card.id) or deque(maxlen=SPAN_S // STEP_S)
            if not points or points[-1][0] != step:
                points.append((step, gpu.pressure))
            elif (gpu.pressure or 0) > (points[-1][1] or 0):
                points[-1] = step, gpu.pressure

    def ages(self, most: int = SPAN_S // STEP_S) -> Trends:
        """Seconds ago and pressure, oldest first."""
        now = uptime()
        return {
            gpu: [
                (round(age, 1), pressure and round(pressure, 4))
                for step, pressure in list(points)[-most:]
                if (age := max(0.0, now - (step + 0.5) * STEP_S)) <= SPAN_S
            ]
            for gpu, points in self._points.items()
        }

"""Each GPU's last half hour, for the page's chart."""

from collections import deque
from collections.abc import Sequence

from vrammon.values.hardware import Measure

SPAN_S = 1800
STEP_S = 2  # each point is the highest pressure of its step, so that no spike is lost


class Trend:
    def __init__(self) -> None:
        self._points: dict[str, deque[tuple[int, float | None]]] = {}

    def add(self, gpus: Sequence[Measure], uptime: float) -> None:
        step = int(uptime // STEP_S)
        before, self._points = self._points, {}
        for gpu in gpus:
            points = self._points[gpu.card.id] = before.get(gpu.card.id) or deque(maxlen=SPAN_S // STEP_S)
            if not points or points[-1][0] != step:
                points.append((step, gpu.pressure))
            elif (gpu.pressure or 0) > (points[-1][1] or 0):
                points[-1] = step, gpu.pressure

    def ages(self, uptime: float) -> dict[str, list[tuple[float, float | None]]]:
        """Seconds ago and pressure, oldest first."""
        return {
            gpu: [
                (round(age, 1), pressure and round(pressure, 4))
                for step, pressure in points
                if (age := max(0.0, uptime - (step + 0.5) * STEP_S)) <= SPAN_S
            ]
            for gpu, points in self._points.items()
        }

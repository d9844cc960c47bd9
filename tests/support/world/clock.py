"""Simulated time, which jumps from one appointment to the next."""

import heapq
import itertools

MOMENT_S = 0.002  # A round trip on loopback.


class Clock:
    def __init__(self):
        self.now = 1000.0
        self.wall_clock_ahead_s = 0
        self._agenda = []
        self._order = itertools.count()

    @property
    def unix_time(self):
        return 1.8e9 + self.now + self.wall_clock_ahead_s

    def after(self, seconds, what):
        """Calls `what` that much later. Appointments for the same moment are kept in the order of their making."""
        heapq.heappush(self._agenda, (self.now + seconds, next(self._order), what))

    def pass_time(self, seconds):
        end = self.now + seconds
        while self._agenda and self._agenda[0][0] <= end:
            due, _, what = heapq.heappop(self._agenda)
            self.now = max(self.now, due)
            what()
        self.now = end

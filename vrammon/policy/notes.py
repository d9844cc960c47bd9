"""Rule 4: a full GPU evicts only for memory taken since its note."""

from vrammon.values.hardware import Measure
from vrammon.values.saved import Note
from vrammon.values.text import GIB, MIB

SIGNIFICANT_BYTES = 512 * MIB
CRAMPED_BYTES = GIB
STEADY_S = 300.0
STEP_BYTES, FILLED_S = 64 * MIB, 2.0  # memory has stopped filling when it has not taken such a step for this long


def note_of(gpu: Measure) -> Note:
    spilled = gpu.gtt.used if gpu.gtt and not gpu.card.unified else None
    return Note(gpu.available or 0, spilled)


def spill_since(note: Note, gpu: Measure) -> int:
    """A full discrete AMD card does not refuse memory; it moves some to GTT."""
    spilled = note_of(gpu).spilled
    return 0 if spilled is None or note.spilled is None else max(0, spilled - note.spilled)


def taken_since(note: Note, gpu: Measure) -> int:
    return note.available - (gpu.available or 0) + spill_since(note, gpu)


def has_grown(note: Note, gpu: Measure) -> bool:
    """The test of growth for a GPU that may have less than 512 MiB left to lose."""
    return taken_since(note, gpu) >= min(SIGNIFICANT_BYTES, max(note.available // 2, 64 * MIB))


class Notebook:
    """One GPU's note, and the occasions on which it is taken."""

    def __init__(self) -> None:
        self.note: Note | None = None
        self._load_seen_at: float | None = None
        self._evicted_under: Note | None = None
        self._steady: tuple[Note, float] | None = None
        self._last_step: tuple[Note, float] | None = None
        self.risen_at = float("-inf")

    @property
    def awaits_reading(self) -> bool:
        return self.note is None or self._load_seen_at is not None

    def is_contended(self, gpu: Measure) -> bool:
        if self.note is None or self.awaits_reading or gpu.available is None:
            return False
        return taken_since(self.note, gpu) >= max(self.note.available / 2, SIGNIFICANT_BYTES)

    def has_filled(self, gpu: Measure) -> bool:
        """Memory was taken since the note, and no more is being taken."""
        if self.note is None or self._last_step is None or gpu.available is None:
            return False
        return taken_since(self.note, gpu) >= SIGNIFICANT_BYTES and gpu.at - self._last_step[1] >= FILLED_S

    def load_finished(self, now: float, evicted_under: Note | None) -> None:
        """`evicted_under` is the note that this model was evicted under, if it is returning."""
        self._load_seen_at, self._evicted_under = now, evicted_under

    def resume(self, saved: Note) -> None:
        self.note, self._load_seen_at = saved, None

    def update(self, gpu: Measure, holds_models: bool, now: float) -> None:
        if gpu.available is None:
            self._steady = None
            return
        present = note_of(gpu)
        if self._load_seen_at is not None and gpu.at > self._load_seen_at:
            # A model that returns to a cramped GPU is judged as before: it stays if what displaced it has gone.
            cramped = gpu.available < CRAMPED_BYTES
            self.note = self._evicted_under if cramped and self._evicted_under else present
            self._load_seen_at = None
        if self._last_step is None or abs(taken_since(self._last_step[0], gpu)) >= STEP_BYTES:
            self._last_step = present, gpu.at
        if self.note is None:
            self.note = present
        elif gpu.available >= self.note.available + SIGNIFICANT_BYTES:
            self.note, self.risen_at = present, now
        elif present.spilled is not None and (self.note.spilled is None or present.spilled < self.note.spilled):
            self.note = Note(self.note.available, present.spilled)

        if holds_models:
            self._steady = None
        elif self._steady is None or abs(taken_since(self._steady[0], gpu)) >= SIGNIFICANT_BYTES:
            self._steady = present, now
        elif now - self._steady[1] >= STEADY_S:
            self.note, self._steady = present, None

"""Keeps one nvidia-smi running for all the cards, or one for each while any of them fails."""

import threading
import time
from collections.abc import Callable, Collection
from contextlib import suppress
from typing import NamedTuple

from vrammon.machine.drivers import nvidia_output
from vrammon.machine.drivers.nvidia_output import FORMAT, GPU_QUERY, LAPSE_S, LOST, UNLISTED, Answers, Problem, Row
from vrammon.machine.files import Files
from vrammon.machine.runs import Run

SLOW_START_S = 45.0  # without persistence mode, a start has taken 26 s
SLOWEST_START_S = 180.0  # each start that is given up doubles the patience, up to this
SHORTEST_PERIOD_S, LONGEST_PERIOD_S = 0.1, 0.5
FIRST_RETRY_S, LAST_RETRY_S = 1.0, 60.0
NOT_FOUND = 6  # its exit status for an id that it does not have

# Any query keeps a laptop's card awake, for up to two minutes by users' reports.
GAP_S = 120.0
FIRST_WATCH_S, LAST_WATCH_S = 10.0, 3600.0  # a card that stays awake through its gaps gets them ever more rarely

Cards = frozenset[str]


class QuietGaps:
    """When to stop asking an idle card that is able to sleep."""

    def __init__(self) -> None:
        self._watch_s = FIRST_WATCH_S
        self._idle_since: float | None = None
        self._until = 0.0

    def update(self, awake: bool, idle: bool, now: float) -> bool:
        """Returns whether this is a gap."""
        if not awake:
            self._watch_s = FIRST_WATCH_S
            self.interrupt()
        elif now < self._until:
            return True
        elif not idle:
            self._idle_since = None
        elif self._idle_since is None:
            self._idle_since = now
        elif now - self._idle_since >= self._watch_s:
            self._until, self._idle_since = now + GAP_S, None
            self._watch_s = min(self._watch_s * 8, LAST_WATCH_S)
            return True
        return False

    def interrupt(self) -> None:
        self._idle_since, self._until = None, 0.0


class _Ending(NamedTuple):
    problem: str | None
    first_row_s: float | None  # how long that took, if one came
    timed_out: bool = False


class Streams:
    def __init__(self, files: Files, period_s: float, on_news: Callable[[], None]) -> None:
        self.answers, self._files, self._on_news = Answers(), files, on_news
        self._loop = f"--loop-ms={round(1000 * min(max(period_s, SHORTEST_PERIOD_S), LONGEST_PERIOD_S))}"
        self._changed = threading.Condition()
        self._threads: dict[Cards, tuple[threading.Thread, threading.Event]] = {}
        self._runs: dict[Run, Cards | None] = {}  # with the cards that each streams
        self._asked: Cards = frozenset()
        self._every: Cards = frozenset()
        self._split_at: float | None = None

    def follow(self, asked: Cards, every: Cards) -> None:
        """Stream these cards, and no others."""
        with self._changed:
            for gpu in self._asked - asked:
                self.answers.forget_figures(gpu)
            self._asked, self._every = asked, every
            if self._split_at is not None and time.monotonic() - self._split_at > LAST_RETRY_S:
                listed = self._listed()
                self._split_at = None if len(listed) > 1 and all(map(self.answers.current, listed)) else self._split_at
            self._arrange()

    def groups(self, gpus: Collection[str]) -> list[Cards]:
        """One lost card ends a whole query, and its message need not say which."""
        return [frozenset(gpus)] if self._split_at is None else [frozenset([gpu]) for gpu in sorted(gpus)]

    def start(self, query: str, cards: Cards, *more: str) -> Run:
        """Names the cards only to leave others alone, even ones that sysfs has lost: an absent id fails the call."""
        only = [f"--id={','.join(sorted(cards))}"] if self._split_at is not None or self._listed() - cards else []
        with self._changed:
            run = self._files.run(["nvidia-smi", query, FORMAT, *only, *more])
            self._runs = {each: its for each, its in self._runs.items() if not each.is_over} | {
                run: cards if more else None
            }
        return run

    def wait(self, patience_s: float) -> bool:
        with self._changed:
            self._changed.wait_for(lambda: all(map(self.answers.is_settled, self._asked)), patience_s)
            return bool(self._asked)

    def close(self) -> None:
        threads = [thread for thread, _ in self._threads.values()]
        self.follow(frozenset(), frozenset())
        for run in list(self._runs):
            run.kill()
        for thread in threads:
            thread.join(2 * Run.REAP_S)

    def _listed(self) -> Cards:
        return frozenset(gpu for gpu in self._every if not self.answers.is_unlisted(gpu))

    def _arrange(self) -> None:
        wanted = set(self.groups(self._asked)) if self._asked else set()
        for cards in self._threads.keys() - wanted:
            self._threads.pop(cards)[1].set()
            for run in [run for run, its in self._runs.items() if its == cards]:
                run.kill()
        for cards in wanted - self._threads.keys():
            stopped = threading.Event()
            thread = threading.Thread(target=self._keep_running, args=(cards, stopped), name="vrammon-smi", daemon=True)
            self._threads[cards] = thread, stopped
            thread.start()

    def _keep_running(self, cards: Cards, stopped: threading.Event) -> None:
        retry_s, start_s = FIRST_RETRY_S, SLOW_START_S
        while True:
            with self._changed:
                if stopped.is_set():
                    return
                started, run = time.monotonic(), self.start(GPU_QUERY, cards, self._loop)
            with run:
                problem, first_row_s, timed_out = self._read(run, cards, start_s, stopped)
            with self._changed:
                if stopped.is_set():
                    return
                is_own = len(cards) == 1 or not run.began
                if problem and (is_own or timed_out):
                    self.answers.problems |= dict.fromkeys(cards, Problem(problem, started, is_own))
                if problem and run.began:
                    self._split_at = time.monotonic()
                    self._arrange()
            self._tell()
            if first_row_s is None:
                start_s = max(SLOW_START_S, min(2 * start_s if timed_out else 0, SLOWEST_START_S))
            else:
                # One that was prompt and then hung is tried promptly once, in case that was all.
                start_s = LAPSE_S if first_row_s < LAPSE_S / 2 else max(SLOW_START_S, 2 * first_row_s)
                retry_s = FIRST_RETRY_S if time.monotonic() - started > LAST_RETRY_S else retry_s
            stopped.wait(retry_s)
            retry_s = min(retry_s * 2, LAST_RETRY_S)

    def _read(self, run: Run, cards: Cards, start_s: float, stopped: threading.Event) -> _Ending:
        """A round has ended when a line comes again."""
        started, first_row_s = time.monotonic(), None
        heard, remarks, deadline = set[str](), list[str](), started + start_s

        def end_round() -> str | None:
            missing = (cards - heard) & self._listed()
            if missing and remarks:
                return f"nvidia-smi says: {nvidia_output.gist(remarks)}"
            if missing and not stopped.is_set():
                self.answers.problems |= dict.fromkeys(missing, Problem(UNLISTED, started))
                self._tell()
            return None

        def patience_s() -> float:
            return deadline - time.monotonic()

        for line in run.lines(patience_s):
            row = nvidia_output.parse_row(line)
            remark = "" if row else nvidia_output.remark_in(line)
            if row.gpu in heard if row else remark in remarks:
                if problem := end_round():
                    return _Ending(problem, first_row_s)
                heard, remarks = set(), []
            if row and row.gpu in cards:
                first_row_s, deadline = first_row_s or time.monotonic() - started, time.monotonic() + LAPSE_S
                heard.add(row.gpu)
                self._take(row, stopped)
            elif remark:
                remarks.append(remark)
        said = f": {nvidia_output.gist(remarks)}" if remarks else ""
        if run.problem:
            return _Ending(run.problem, first_row_s)
        if run.status is None:
            waited_s = start_s if first_row_s is None else LAPSE_S
            return _Ending(f"nvidia-smi gave no answer in {waited_s:.0f} s{said}", first_row_s, timed_out=True)
        if run.status == NOT_FOUND and len(cards) == 1 and not LOST.search(said):
            return _Ending(UNLISTED, first_row_s)
        return _Ending(f"nvidia-smi exited with status {run.status}{said}" if run.status else end_round(), first_row_s)

    def _take(self, row: Row, stopped: threading.Event) -> None:
        with self._changed:
            is_news = not self.answers.current(row.gpu)
            if not stopped.is_set():  # a late row would have its card asked for processes, which wakes it
                self.answers.take(row)
        if is_news:
            self._tell()

    def _tell(self) -> None:
        with self._changed:
            self._changed.notify_all()
        with suppress(RuntimeError):  # its loop has closed
            self._on_news()

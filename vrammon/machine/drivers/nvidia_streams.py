"""Keeps one nvidia-smi running for all the cards, or one for each while any of them fails."""

import threading
import time
from collections.abc import Callable, Collection
from contextlib import suppress

from vrammon.machine.drivers.nvidia_output import FORMAT, GPU_QUERY, LAPSE_S, WITHHELD, Answers, parse_row
from vrammon.machine.files import Files
from vrammon.machine.runs import Run

SLOW_START_S = 45.0  # without persistence mode, a start has taken 26 s
SHORTEST_PERIOD_S, LONGEST_PERIOD_S = 0.1, 0.5
FIRST_RETRY_S, LAST_RETRY_S = 1.0, 60.0
NOT_FOUND = 6  # its exit status for an id that it does not have
MOST_REMARKS = 3

# Any query keeps a laptop's card awake, for up to two minutes by users' reports.
GAP_S = 120.0
FIRST_WATCH_S, LAST_WATCH_S = 10.0, 3600.0  # a card that stays awake through its gaps gets them ever more rarely

Cards = frozenset[str]


class QuietGaps:
    """When to stop asking idle cards that are allowed to sleep."""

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
            been_split_s = 0.0 if self._split_at is None else time.monotonic() - self._split_at
            if been_split_s > LAST_RETRY_S and all(map(self.answers.current, every)):
                self._split_at = None
            self._arrange()

    def groups(self, gpus: Collection[str]) -> list[Cards]:
        """One lost card ends a whole query, and its message need not say which."""
        return [frozenset(gpus)] if self._split_at is None else [frozenset([gpu]) for gpu in sorted(gpus)]

    def start(self, query: str, cards: Cards, *more: str) -> Run:
        """Names the cards only when some must be left alone, because one absent id fails the whole call."""
        left_alone = {gpu for gpu in self._every - cards if self.answers.problems.get(gpu) != WITHHELD}
        only = [f"--id={','.join(sorted(cards))}"] if left_alone else []
        with self._changed:
            run = self._files.run(["nvidia-smi", query, FORMAT, *only, *more])
            self._runs = {each: its for each, its in self._runs.items() if not each.is_over} | {
                run: cards if more else None
            }
        return run

    def wait(self, patience_s: float) -> bool:
        def have_answered() -> bool:
            return all(self.answers.current(gpu) or gpu in self.answers.problems for gpu in self._asked)

        with self._changed:
            self._changed.wait_for(have_answered, patience_s)
            return bool(self._asked)

    def close(self) -> None:
        threads = [thread for thread, _ in self._threads.values()]
        self.follow(frozenset(), frozenset())
        for run in list(self._runs):
            run.kill()
        for thread in threads:
            thread.join(2 * Run.REAP_S)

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
                problem, took_s = self._read(run, cards, start_s)
            with self._changed:
                if stopped.is_set():
                    return
                if problem and len(cards) > 1 and run.began:
                    self._split_at = time.monotonic()
                    self._arrange()
                    if took_s is not None or run.status is not None:  # else each would be waited for as long again
                        return
                self.answers.problems |= dict.fromkeys(cards, problem) if problem else {}
            self._tell()
            # One that was prompt and then hung is tried promptly once, in case that was all.
            start_s = LAPSE_S if took_s is not None and took_s < LAPSE_S / 2 else SLOW_START_S
            retry_s = FIRST_RETRY_S if took_s is not None and time.monotonic() - started > LAST_RETRY_S else retry_s
            stopped.wait(retry_s)
            retry_s = min(retry_s * 2, LAST_RETRY_S)

    def _read(self, run: Run, cards: Cards, start_s: float) -> tuple[str | None, float | None]:
        """Returns what went wrong, and how long its first row took. A round has ended when a line comes again."""
        started, took_s = time.monotonic(), None
        heard, remarks, deadline = set[str](), list[str](), started + start_s

        def missing() -> set[str]:
            return {gpu for gpu in cards - heard if self.answers.problems.get(gpu) != WITHHELD}

        def end_round() -> str | None:
            if missing() and remarks:
                return f"nvidia-smi says: {' '.join(remarks[:MOST_REMARKS])}"
            if absent := missing():
                self.answers.problems |= dict.fromkeys(absent, WITHHELD)
                self._tell()
            return None

        def patience_s() -> float:
            return deadline - time.monotonic()

        for line in run.lines(patience_s):
            row, remark = parse_row(line), line.strip()[:160]
            if row.gpu in heard if row else remark in remarks:
                if problem := end_round():
                    return problem, took_s
                heard, remarks = set(), []
            if row and row.gpu in cards:
                took_s, deadline = took_s or time.monotonic() - started, time.monotonic() + LAPSE_S
                is_news = not self.answers.current(row.gpu)
                heard.add(row.gpu)
                self.answers.take(row)
                if is_news:
                    self._tell()
            elif remark and not row:
                remarks.append(remark)
        if run.status is None:
            return run.problem or f"nvidia-smi gave no answer in {start_s if took_s is None else LAPSE_S:g} s", took_s
        if run.status == NOT_FOUND and len(cards) == 1:
            return WITHHELD, took_s
        said = f": {' '.join(remarks[:MOST_REMARKS])}" if remarks else ""
        return f"nvidia-smi exited with status {run.status}{said}" if run.status else end_round(), took_s

    def _tell(self) -> None:
        with self._changed:
            self._changed.notify_all()
        with suppress(RuntimeError):  # its loop has closed
            self._on_news()

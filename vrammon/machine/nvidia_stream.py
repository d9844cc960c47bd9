"""The daemon's one long-running nvidia-smi: started for awake cards, with a deadline, a back-off and quiet gaps."""

import asyncio
import signal
import time
from collections.abc import Callable
from contextlib import suppress
from subprocess import DEVNULL, PIPE

from vrammon.machine import nvidia
from vrammon.machine.nvidia import Answers
from vrammon.plumbing.children import REAP_S, signal_group
from vrammon.plumbing.environment import child_options
from vrammon.values.text import MIB

MAX_PERIOD_S = 0.5
DEADLINE_S = nvidia.LAPSE_S
FIRST_RETRY_S, LAST_RETRY_S = 1.0, 60.0
RETRY_LOST_S = 60.0
MAX_LINE_BYTES = 4096
MAX_LINES_PER_S = 5000  # far above any real answer; a flood counts as garbage

# Any query keeps a laptop's card awake, for up to two minutes by users' reports.
GAP_S = 120.0
FIRST_WATCH_S, LAST_WATCH_S = 10.0, 3600.0  # a card that stays awake through its gaps gets them ever more rarely
IDLE_BYTES = 200 * MIB  # above this the driver keeps video memory powered anyway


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


class Stream:
    def __init__(self, answers: Answers, period_s: float, on_news: Callable[[], None]) -> None:
        self._answers, self._on_news = answers, on_news
        self._period_ms = round(1000 * min(max(period_s, 0.1), MAX_PERIOD_S))
        self._task: asyncio.Task[None] | None = None
        self._asked: frozenset[str] = frozenset()
        self._retry_s, self._not_before = FIRST_RETRY_S, 0.0
        self.answered = asyncio.Event()  # the present child has said all that it will say at first, or has failed

    async def follow(self, asked: frozenset[str], every: frozenset[str]) -> None:
        """Have one child stream these cards, or none if there are none."""
        if asked == self._asked:
            return
        await self.close()
        self._answers.forget_figures(every - asked)
        self._asked = asked
        if asked:
            self.answered.clear()
            self._task = asyncio.create_task(self._keep_running(asked, every))

    async def close(self) -> None:
        task, self._task, self._asked = self._task, None, frozenset()
        if task:
            task.cancel()
            await asyncio.wait([task])

    async def _keep_running(self, asked: frozenset[str], every: frozenset[str]) -> None:
        skipped: frozenset[str] = frozenset()
        while True:
            await asyncio.sleep(self._not_before - time.monotonic())
            started = time.monotonic()
            try:
                # A lost card can end the whole stream, so it is left out, and tried again now and then.
                async with asyncio.timeout(RETRY_LOST_S if skipped else None):
                    problem = await self._run(asked - skipped, every)
            except TimeoutError:
                skipped = frozenset()
                continue
            lost = asked & self._answers.lost.keys()
            if lost and not skipped and lost != asked:
                skipped = lost
                continue
            if time.monotonic() - started > LAST_RETRY_S:
                self._retry_s = FIRST_RETRY_S
            self._not_before = time.monotonic() + self._retry_s
            self._retry_s, skipped = min(self._retry_s * 2, LAST_RETRY_S), frozenset()
            self._answers.problem = problem
            self._answers.forget_figures(asked)
            self._tell()

    async def _run(self, asked: frozenset[str], every: frozenset[str]) -> str:
        """Returns why it ended."""
        arguments = [*nvidia.query(nvidia.GPU_QUERY, asked, every), f"--loop-ms={self._period_ms}"]
        self._answers.remark = ""
        try:
            child = await asyncio.create_subprocess_exec(
                "nvidia-smi",
                *arguments,
                stdin=DEVNULL,
                stdout=PIPE,
                stderr=DEVNULL,
                limit=MAX_LINE_BYTES,
                **child_options(),
            )
        except OSError as error:
            return f"cannot start nvidia-smi: {error.strerror}"
        assert child.stdout
        try:
            async with asyncio.timeout(DEADLINE_S) as deadline:
                await self._read(child.stdout, deadline, asked, every)
                return self._answers.exited(await child.wait())
        except TimeoutError:
            return f"nvidia-smi gave no answer in {DEADLINE_S:g} s"
        except ValueError:
            return "nvidia-smi printed something other than its rows"
        finally:
            if child.returncode is None:
                signal_group(child.pid, signal.SIGKILL)
            with suppress(TimeoutError):
                await asyncio.wait_for(child.communicate(), REAP_S)

    async def _read(
        self, lines: asyncio.StreamReader, deadline: asyncio.Timeout, asked: frozenset[str], every: frozenset[str]
    ) -> None:
        heard: set[str] = set()
        whole, second, count = False, 0, 0
        async for line in lines:
            now = asyncio.get_running_loop().time()
            second, count = int(now), count + 1 if int(now) == second else 1
            if count > MAX_LINES_PER_S:
                raise ValueError
            if not (gpu := self._answers.feed(line.decode(errors="replace"), every)):
                continue
            deadline.reschedule(now + DEADLINE_S)
            came_round = gpu in heard
            heard.add(gpu)
            if not whole and (came_round or heard >= asked):
                whole, self._answers.problem = True, None
                self._answers.absent |= asked - heard
                self._tell()

    def _tell(self) -> None:
        self.answered.set()
        self._on_news()

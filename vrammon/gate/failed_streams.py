"""Finds a failed load that a server reports inside a reply which it has begun with 200."""

import re
from collections.abc import Callable

OVERLAP_BYTES = 1024  # A report is shorter, so it is found even if it is split between chunks.


class FailureWatch:
    def __init__(self, sign: re.Pattern[bytes], on_failure: Callable[[], None]) -> None:
        self._sign = sign
        self._on_failure = on_failure
        self._tail = b""
        self._has_failed = False

    def read(self, chunk: bytes) -> None:
        """Looks at the next part of the reply, and reports the first failure only."""
        if self._has_failed:
            return
        text = self._tail + chunk
        self._tail = text[-OVERLAP_BYTES:]
        if self._sign.search(text):
            self._has_failed = True
            self._on_failure()

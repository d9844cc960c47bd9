"""Matches models' names against the patterns of the configuration."""

import re
import unicodedata
from collections.abc import Iterable
from fnmatch import translate
from functools import lru_cache

REMEMBERED_NAMES = 2**16  # twice what the most servers can list


def folded(name: str) -> str:
    """The same in any letter case, and whether an accent is one character or two, as in a file name from a Mac."""
    return unicodedata.normalize("NFC", name).lower()


def literal(name: str) -> str:
    """The pattern that matches this name alone."""
    return re.sub(r"([*?[])", r"[\1]", name)


class Patterns:
    """One expression for all of them, and one match for each name: there may be a thousand, and many thousand names."""

    def __init__(self, patterns: Iterable[str] = ()) -> None:
        self.patterns = tuple(patterns)
        self._literal = {folded(pattern): place for place, pattern in reversed(list(enumerate(self.patterns)))}
        self._wild = [place for place, pattern in enumerate(self.patterns) if re.search(r"[*?[]", pattern)]
        # The empty group at the end of each alternative says which one matched.
        self._expression = re.compile("|".join(f"{translate(folded(self.patterns[place]))}()" for place in self._wild))
        self._place_of = lru_cache(REMEMBERED_NAMES)(self._match)

    def __bool__(self) -> bool:
        return bool(self.patterns)

    def first(self, names: Iterable[str]) -> int | None:
        """The place of the first pattern that matches any of the names."""
        places = (place for name in names for place in self._place_of(folded(name)))
        return min(places, default=None) if self.patterns else None

    def _match(self, name: str) -> list[int]:
        places = [self._literal[name]] if name in self._literal else []
        found = self._expression.match(name)
        return [*places, self._wild[found.lastindex - 1]] if found and found.lastindex else places

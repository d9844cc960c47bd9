"""The terminal. Whatever is printed through here stays text: no markup, and no control characters."""

from rich.console import Console
from rich.text import Text

from vrammon.values.text import printable

MAX_WIDTH = 80

Piece = str | tuple[str, str]  # text, or text and its style


def styled(*pieces: Piece) -> Text:
    return Text.assemble(*(printable(p) if isinstance(p, str) else (printable(p[0]), p[1]) for p in pieces))


def fitted(width: int, is_ascii: bool, *pieces: Piece, right: Piece = "") -> Text:
    """One line, cut to the width, with `right` at its end."""
    text, ending = styled(*pieces), styled(right)
    ending = ending if ending.cell_len + 2 <= width else Text()
    room = max(1, width - ending.cell_len - bool(ending))
    text.truncate(room, overflow="crop" if is_ascii else "ellipsis", pad=bool(ending))
    return Text.assemble(text, " " * bool(ending), ending)


class Screen:
    def __init__(self) -> None:
        self._console = Console(highlight=False)
        self.width = max(40, min(self._console.width, MAX_WIDTH))
        self.is_ascii = self._console.options.ascii_only

    def line(self, *pieces: Piece, right: Piece = "") -> None:
        self._console.print(fitted(self.width, self.is_ascii, *pieces, right=right), soft_wrap=True)

    def paragraph(self, words: str, indent: int, style: str = "") -> None:
        for row in styled((words, style)).wrap(self._console, self.width - indent, overflow="fold"):
            row.rstrip()
            self._console.print(Text.assemble(" " * indent, row), soft_wrap=True)

    def verbatim(self, words: str) -> None:
        """Neither cut nor wrapped, so that it can be copied."""
        self._console.print(styled(words), soft_wrap=True)

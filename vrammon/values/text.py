"""Sizes, spans of time and foreign names, as people read them."""

MIB = 2**20
GIB = 2**30

LIMITS = {"vram": "VRAM", "gtt": "the GTT size", "host": "free host RAM"}


def size_text(size: int | None) -> str:
    if size is None:
        return "unknown"
    return f"{size / GIB:.1f} GiB" if size >= GIB else f"{size // MIB} MiB"


def span_text(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.0f} s"
    if seconds < 7200:
        return f"{seconds / 60:.0f} min"
    return f"{seconds / 3600:.0f} h" if seconds < 2 * 86400 else f"{seconds / 86400:.0f} d"


def printable(text: str) -> str:
    """Spell out control characters, so that a name cannot move the cursor or start a line."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)

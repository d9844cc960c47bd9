"""The two stored files. Everything here blocks, and raises OSError."""

import fcntl
import os
from pathlib import Path
from typing import TypeVar

import msgspec

from vrammon.values.reports import Event
from vrammon.values.saved import Saved

T = TypeVar("T")

FORMAT = 1
RECEIPTS, STATE = "history.jsonl", "state.json"
KEPT_RECEIPTS = 1000
MAX_FILE_BYTES = 2**20  # when the history passes this, only the latest receipts are kept


class _Header(msgspec.Struct):
    format: int


def _encode(record: object) -> bytes:
    return msgspec.json.encode({"format": FORMAT} | msgspec.to_builtins(record)) + b"\n"


def _decode(data: bytes, shape: type[T]) -> T | None:
    """None for what a kill cut short, and for a format that a later vrammon wrote."""
    try:
        known = msgspec.json.decode(data, type=_Header).format == FORMAT
        return msgspec.json.decode(data, type=shape) if known else None
    except (msgspec.DecodeError, ValueError, RecursionError):
        return None


def _tail(path: Path, size: int) -> bytes:
    try:
        with path.open("rb") as file:
            file.seek(max(0, file.seek(0, os.SEEK_END) - size))
            return file.read(size)
    except (FileNotFoundError, NotADirectoryError):
        return b""


def _replace(path: Path, data: bytes) -> None:
    draft = path.with_suffix(".new")
    with draft.open("wb") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())
    draft.replace(path)


def read_receipts(folder: Path) -> list[Event]:
    """Oldest first."""
    lines = _tail(folder / RECEIPTS, 2 * MAX_FILE_BYTES).splitlines()
    return [receipt for line in lines if (receipt := _decode(line, Event))][-KEPT_RECEIPTS:]


def append_receipt(folder: Path, receipt: Event) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / RECEIPTS
    lock = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(lock, fcntl.LOCK_EX)  # commands that run without a daemon share the file
        torn = _tail(path, 1) not in (b"", b"\n")
        with path.open("ab") as file:
            file.write(b"\n" * torn + _encode(receipt))
            file.flush()
            os.fsync(file.fileno())
        if path.stat().st_size > MAX_FILE_BYTES:
            latest = _tail(path, MAX_FILE_BYTES * 3 // 4).splitlines(keepends=True)[1:]
            _replace(path, b"".join(latest[-KEPT_RECEIPTS:]))
    finally:
        os.close(lock)


def read_state(folder: Path) -> Saved | None:
    return _decode(_tail(folder / STATE, 8 * MAX_FILE_BYTES), Saved)


def write_state(folder: Path, saved: Saved) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    _replace(folder / STATE, _encode(saved))

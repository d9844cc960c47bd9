"""The stored files. Everything here blocks, and raises OSError."""

import fcntl
import os
from collections.abc import Iterable
from itertools import islice
from pathlib import Path
from typing import TypeVar

import msgspec

from vrammon.values.messages import stored_message
from vrammon.values.reports import LEVEL_EVENTS, RECEIPT_EVENTS, Event, record_fields
from vrammon.values.saved import Saved, Sizes

T = TypeVar("T")

FORMAT = 1
# Each is bounded by itself, so that a flapping level pushes nothing else out.
RECEIPTS = "history.jsonl"
LEVELS = "levels.jsonl"
OTHER_EVENTS = "events.jsonl"
LOADS = "loads.jsonl"
LOGS = (RECEIPTS, LEVELS, OTHER_EVENTS, LOADS)
RECORDS: dict[type, str] = {Saved: "state.json", Sizes: "sizes.json"}
KEPT_EVENTS = 1000
MAX_FILE_BYTES = 2**20  # when a log passes this, only its latest lines are kept


class Damaged(Exception):
    """A file could not be understood. The message is where it has been put."""


class _Header(msgspec.Struct):
    format: int


def _encode(record: object) -> bytes:
    fields = record_fields(record) if isinstance(record, Event) else msgspec.to_builtins(record)
    return msgspec.json.encode({"format": FORMAT} | fields) + b"\n"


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


def _replace(path: Path, lines: Iterable[bytes]) -> None:
    draft = path.with_suffix(".new")
    with draft.open("wb") as file:
        file.writelines(lines)
        file.flush()
        os.fsync(file.fileno())
    draft.replace(path)


def _keep_latest(path: Path) -> None:
    """Line by line, because malloc keeps for each thread the most that it has ever held."""
    with path.open("rb") as file:
        start = file.seek(-MAX_FILE_BYTES * 3 // 4, os.SEEK_END)
        surplus = sum(1 for _ in file) - KEPT_EVENTS
        file.seek(start)
        _replace(path, islice(file, max(1, surplus), None))  # the first is only a line's end


def log_of(event: Event) -> str:
    if event.event in RECEIPT_EVENTS:
        return RECEIPTS
    if event.event in LEVEL_EVENTS:
        return LEVELS
    return LOADS if event.event == "loaded" else OTHER_EVENTS


def read_log(folder: Path, name: str) -> list[Event]:
    """Oldest first."""
    lines = _tail(folder / name, 2 * MAX_FILE_BYTES).splitlines()
    events = [event for line in lines if (event := _decode(line, Event))]
    return [each if each.message else msgspec.structs.replace(each, message=stored_message(each)) for each in events]


def append_event(folder: Path, event: Event) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / log_of(event)
    lock = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(lock, fcntl.LOCK_EX)  # commands that run without a daemon share the file
        torn = _tail(path, 1) not in (b"", b"\n")
        with path.open("ab") as file:
            file.write(b"\n" * torn + _encode(event))
            file.flush()
            os.fsync(file.fileno())
        if path.stat().st_size > MAX_FILE_BYTES:
            _keep_latest(path)
    finally:
        os.close(lock)


def peek_at(folder: Path, shape: type[T]) -> T | None:
    """Reads a record for a command, which leaves a damaged file as it is."""
    return _decode(_tail(folder / RECORDS[shape], 8 * MAX_FILE_BYTES), shape)


def read_record(folder: Path, shape: type[T]) -> T | None:
    path = folder / RECORDS[shape]
    record = peek_at(folder, shape)
    if record is None and path.exists():  # the next save would overwrite it
        raise Damaged(path.replace(path.with_name(f"{path.name}.damaged")))
    return record


def write_record(folder: Path, record: Saved | Sizes) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    _replace(folder / RECORDS[type(record)], [_encode(record)])

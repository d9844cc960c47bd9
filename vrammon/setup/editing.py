"""Adds servers to a configuration, and leaves every line and comment of the user's as it is."""

import os
import shutil
import stat
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

import yaml

from vrammon.discovery.entries import Entry, block_text, flow_text
from vrammon.settings import ConfigError
from vrammon.settings.document import MAX_BYTES, read_document

BYTE_ORDER_MARK = "\ufeff"
HEADING = b"# `vrammon check-config` checks this file, and `vrammon setup` adds new servers to it.\n"


def content_of(path: Path) -> bytes | None:
    with suppress(FileNotFoundError), path.open("rb") as file:
        return file.read(MAX_BYTES + 1)
    return None


def with_servers(data: bytes, entries: Sequence[Entry]) -> bytes:
    """Each edit is read back. Raises ValueError if none means just the old document with these servers."""
    if not entries:
        return data
    try:
        text = data.decode()
    except UnicodeDecodeError:
        raise ValueError("it is not UTF-8; save it as that") from None
    before, added = read_document(data), read_document(block_text(entries).encode())
    assert isinstance(added, dict)
    kept = before if isinstance(before, dict) else {}
    wanted = kept | {"servers": [*(kept.get("servers") or []), *added["servers"]]}
    mark = BYTE_ORDER_MARK * text.startswith(BYTE_ORDER_MARK)
    for edited in _edits(text.removeprefix(mark), entries):
        with suppress(ValueError):
            if read_document(result := (mark + edited).encode()) == wanted:
                return result
    raise ValueError("`servers` is written in a way that cannot be added to")


def others_may_read(path: Path) -> bool:
    return path.exists() and bool(path.stat().st_mode & stat.S_IROTH)


def write_privately(path: Path, before: bytes | None, after: bytes, group: str | None) -> None:
    """It may come to hold a notification's secret. A link to it is kept."""
    path = path.resolve()
    if content_of(path) != before:
        raise ConfigError(f"{path} was changed meanwhile; run `vrammon setup` again.")
    if after == before and not others_may_read(path) and not group:
        return
    umask = os.umask(0o022)  # the service has to get into the folder
    path.parent.mkdir(parents=True, exist_ok=True)
    os.umask(umask)
    draft = path.with_name(f".{path.name}.new")
    draft.unlink(missing_ok=True)
    with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
        file.write(after)
        file.flush()
        os.fsync(file.fileno())
    if before is not None:  # a group that was chosen to read it still can
        earlier = path.stat()
        with suppress(PermissionError):
            os.chown(draft, earlier.st_uid, earlier.st_gid)
            draft.chmod(earlier.st_mode & (0o600 if others_may_read(path) else 0o640))
    if group:
        shutil.chown(draft, group=group)
        draft.chmod(0o640)
    draft.replace(path)


def _edits(text: str, entries: Sequence[Entry]) -> Iterator[str]:
    newline = next((each for each in ("\r\n", "\n", "\r") if each in text), "\n")

    def lines(indent: int) -> str:
        return "".join(f"{' ' * indent}- {flow_text(entry)}{newline}" for entry in entries)

    def after_the_line_of(index: int, addition: str) -> str:
        end = text.find(newline[-1], index) + 1
        return text[:end] + addition + text[end:] if end else text + newline * bool(text) + addition

    top, inline = yaml.compose(text, yaml.BaseLoader), ", ".join(map(flow_text, entries))
    pairs = top.value if isinstance(top, yaml.MappingNode) else []
    key, value = next((pair for pair in pairs if pair[0].value == "servers"), (None, None))
    if key is None or value is None:
        indent = pairs[0][0].start_mark.column if pairs else 0
        block = f"{' ' * indent}servers:{newline}{lines(indent + 2)}"
        yield after_the_line_of(max(0, len(text) - 1), block)
        if top:
            yield after_the_line_of(_end_of(top), block)
            inside = top.start_mark.index + 1
            yield f"{text[:inside]}servers: [{inline}]{', ' * bool(pairs)}{text[inside:]}"
    elif isinstance(value, yaml.ScalarNode):  # it is empty, or null
        yield after_the_line_of(key.end_mark.index, lines(key.start_mark.column + 2))
        yield f"{text[: value.start_mark.index].rstrip()} [{inline}]{text[value.end_mark.index :]}"
    elif value.flow_style:
        end = value.value[-1].end_mark.index if value.value else value.end_mark.index - 1
        yield f"{text[:end]}{', ' * bool(value.value)}{inline}{text[end:]}"
    else:
        first_line = text[text.rfind(newline[-1], 0, value.value[0].start_mark.index) + 1 :]
        for indent in (value.start_mark.column, len(first_line) - len(first_line.lstrip(" ")), key.start_mark.column):
            yield after_the_line_of(_end_of(value), lines(indent))


def _end_of(node: yaml.Node) -> int:
    """The last character of its last value. A block's own end is wherever the next thing starts."""
    if isinstance(node, yaml.CollectionNode) and not node.flow_style:
        children = [each for item in node.value for each in (item if isinstance(item, tuple) else (item,))]
        return max(map(_end_of, children))
    return int(node.end_mark.index) - 1

"""Adds servers or a dry run to a configuration, and leaves every other line and comment of the user's as it is."""

import os
import shutil
import stat
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from vrammon.discovery.entries import Entry, block_text, flow_text
from vrammon.settings import ConfigError
from vrammon.settings.document import MAX_BYTES, read_document

BYTE_ORDER_MARK = "\ufeff"
DRY_RUN = "dry_run: true"
HEADING = b"# `vrammon check-config` checks this file, and `vrammon setup` adds new servers to it.\n"


def content_of(path: Path) -> bytes | None:
    with suppress(FileNotFoundError), path.open("rb") as file:
        return file.read(MAX_BYTES + 1)
    return None


def with_servers(data: bytes, entries: Sequence[Entry]) -> bytes:
    """Returns the document with these servers added. Raises ValueError if it cannot be edited."""
    if not entries:
        return data
    added = _mapping_of(block_text(entries).encode())["servers"]
    before = _mapping_of(data)
    wanted = before | {"servers": [*(before.get("servers") or []), *added]}
    return _edited(data, "servers", wanted, lambda text: _server_edits(text, entries))


def with_dry_run(data: bytes) -> bytes:
    """Returns the document with `dry_run: true` under `eviction`. Raises ValueError if it cannot be edited."""
    before = _mapping_of(data)
    wanted = before | {"eviction": (before.get("eviction") or {}) | _mapping_of(DRY_RUN.encode())}
    return _edited(data, "eviction", wanted, _dry_run_edits)


def _mapping_of(data: bytes) -> dict[str, Any]:
    document = read_document(data)
    return document if isinstance(document, dict) else {}


def _edited(data: bytes, key: str, wanted: object, edits: Callable[[str], Iterator[str]]) -> bytes:
    """Returns the first of the edits that reads back as the wanted document."""
    try:
        text = data.decode()
    except UnicodeDecodeError:
        raise ValueError("it is not UTF-8; save it as that") from None
    mark = BYTE_ORDER_MARK * text.startswith(BYTE_ORDER_MARK)
    for edited in edits(text.removeprefix(mark)):
        with suppress(ValueError):
            if read_document(result := (mark + edited).encode()) == wanted:
                return result
    raise ValueError(f"`{key}` is written in a way that cannot be added to")


def others_may_read(path: Path) -> bool:
    return path.exists() and bool(path.stat().st_mode & stat.S_IROTH)


def write_privately(path: Path, before: bytes | None, after: bytes, group: str | None) -> None:
    """It may come to hold a notification's secret. A link to it is kept."""
    path = path.resolve()
    if content_of(path) != before:
        raise ConfigError(f"{path} was changed meanwhile; run `vrammon setup` again.")
    if after == before and not others_may_read(path) and not group:
        return
    umask = os.umask(0o022)  # the daemon has to get into the folder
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


def _dry_run_edits(text: str) -> Iterator[str]:
    """Yields the ways in which `dry_run: true` might be put into this document."""
    newline = _newline_of(text)
    top = yaml.compose(text, yaml.BaseLoader)
    key, eviction = _find(top, "eviction")
    if key is None or eviction is None:
        yield from _new_key_edits(text, top, "eviction", [DRY_RUN], f"{{{DRY_RUN}}}")
        return
    own_key, own_value = _find(eviction, "dry_run")
    if own_key and own_value:
        yield text[: own_key.start_mark.index] + DRY_RUN + text[own_value.end_mark.index :]
    elif isinstance(eviction, yaml.MappingNode) and eviction.value and not eviction.flow_style:
        first_key = eviction.value[0][0].start_mark
        line_start = first_key.index - first_key.column
        yield f"{text[:line_start]}{' ' * first_key.column}{DRY_RUN}{newline}{text[line_start:]}"
    elif isinstance(eviction, yaml.MappingNode):
        inside = eviction.start_mark.index + 1
        yield f"{text[:inside]}{DRY_RUN}{', ' * bool(eviction.value)}{text[inside:]}"
    else:  # It is empty, or null.
        yield f"{text[: eviction.start_mark.index].rstrip()} {{{DRY_RUN}}}{text[eviction.end_mark.index :]}"


def _new_key_edits(text: str, top: yaml.Node | None, key: str, lines: Sequence[str], inline: str) -> Iterator[str]:
    """Yields the ways to add a key to the top level. Its value is given both as a block's lines and in flow style."""
    newline = _newline_of(text)
    pairs = top.value if isinstance(top, yaml.MappingNode) else []
    indent = " " * pairs[0][0].start_mark.column if pairs else ""
    block = f"{indent}{key}:{newline}" + "".join(f"{indent}  {line}{newline}" for line in lines)
    yield _after_the_line(text, max(0, len(text) - 1), block)
    if top:
        yield _after_the_line(text, _end_of(top), block)
        inside = top.start_mark.index + 1
        yield f"{text[:inside]}{key}: {inline}{', ' * bool(pairs)}{text[inside:]}"


def _find(mapping: yaml.Node | None, name: str) -> tuple[yaml.Node | None, yaml.Node | None]:
    """Returns the nodes of a key and its value."""
    pairs = mapping.value if isinstance(mapping, yaml.MappingNode) else []
    return next((pair for pair in pairs if pair[0].value == name), (None, None))


def _newline_of(text: str) -> str:
    return next((each for each in ("\r\n", "\n", "\r") if each in text), "\n")


def _after_the_line(text: str, index: int, addition: str) -> str:
    """Inserts whole lines below the line that has this index."""
    newline = _newline_of(text)
    end = text.find(newline[-1], index) + 1
    return text[:end] + addition + text[end:] if end else text + newline * bool(text) + addition


def _server_edits(text: str, entries: Sequence[Entry]) -> Iterator[str]:
    """Yields the ways in which these entries might be added to this document."""
    newline = _newline_of(text)
    items = [f"- {flow_text(entry)}" for entry in entries]
    inline = ", ".join(map(flow_text, entries))

    def lines(indent: int) -> str:
        return "".join(f"{' ' * indent}{item}{newline}" for item in items)

    top = yaml.compose(text, yaml.BaseLoader)
    key, value = _find(top, "servers")
    if key is None or value is None:
        yield from _new_key_edits(text, top, "servers", items, f"[{inline}]")
    elif isinstance(value, yaml.ScalarNode):  # it is empty, or null
        yield _after_the_line(text, key.end_mark.index, lines(key.start_mark.column + 2))
        yield f"{text[: value.start_mark.index].rstrip()} [{inline}]{text[value.end_mark.index :]}"
    elif isinstance(value, yaml.CollectionNode) and value.flow_style:
        end = value.value[-1].end_mark.index if value.value else value.end_mark.index - 1
        yield f"{text[:end]}{', ' * bool(value.value)}{inline}{text[end:]}"
    else:
        first_line = text[text.rfind(newline[-1], 0, value.value[0].start_mark.index) + 1 :]
        for indent in (value.start_mark.column, len(first_line) - len(first_line.lstrip(" ")), key.start_mark.column):
            yield _after_the_line(text, _end_of(value), lines(indent))


def _end_of(node: yaml.Node) -> int:
    """The last character of its last value. A block's own end is wherever the next thing starts."""
    if isinstance(node, yaml.CollectionNode) and not node.flow_style:
        children = [each for item in node.value for each in (item if isinstance(item, tuple) else (item,))]
        return max(map(_end_of, children))
    return int(node.end_mark.index) - 1

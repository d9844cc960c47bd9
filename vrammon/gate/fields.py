"""Finds the top-level fields that a server's file wants in a request's body, which may be JSON or a form."""

import json
import mmap
import re
from collections.abc import Mapping
from functools import cache
from typing import Any

import msgspec

from vrammon.servers.calls import WantedFields
from vrammon.values.text import MIB

MAX_KEYS = 1000  # Each of these costs a call of Python. No server's API has a tenth as many.
MAX_LOOSE_BYTES = MIB  # Reading loose JSON makes an object of every value, which can take 30 times the room.
MAX_FORM_PARTS = 1000  # No server's form has a tenth as many.
MAX_PART_HEAD_BYTES = 16 * 1024  # The headers of one part of a form, which are a name and a type.

Buffer = bytes | bytearray | mmap.mmap
Fields = dict[str, bytes]


class _Key(str):
    """A top-level key. msgspec calls a hook for each key of a type that it does not know."""


class _TooManyKeys(Exception):
    pass


def read_fields(data: Buffer, content_type: str, wanted: WantedFields) -> Fields | None:
    """Returns the wanted fields as JSON, each cut to its limit, or None if the body cannot be read."""
    if boundary := re.match(r'multipart/form-data;.*?boundary="?([^";]+)', content_type, re.IGNORECASE):
        delimiter = b"--" + boundary[1].strip().encode(errors="replace")
        return _form_fields(data, delimiter, wanted)
    # Servers take JSON whatever its Content-Type says.
    try:
        return _select(_json_values(data, wanted), wanted)
    except (msgspec.DecodeError, ValueError, RecursionError):
        return _loose_json_fields(data, wanted)


def _select(values: Mapping[str, bytes | msgspec.Raw], wanted: WantedFields) -> Fields:
    """Copies the start of each wanted value. A name matches in any case, as it does in Ollama."""
    fields = {}
    for name, value in values.items():
        if limit := wanted.get(name.lower()):
            fields[str(name)] = bytes(memoryview(value)[:limit])
    return fields


def _json_values(data: Buffer, wanted: WantedFields) -> Mapping[str, msgspec.Raw]:
    """Returns views of the top-level values, without decoding or copying them."""
    keys_seen = 0

    def count_key(_type: type, name: str) -> _Key:
        nonlocal keys_seen
        keys_seen += 1
        if keys_seen > MAX_KEYS:
            raise _TooManyKeys
        return _Key(name)

    try:
        values: Mapping[Any, msgspec.Raw] = msgspec.json.decode(data, type=dict[_Key, msgspec.Raw], dec_hook=count_key)
    except _TooManyKeys:
        # A struct skips any number of other keys at no cost in memory, but it matches only exact names.
        struct = msgspec.json.decode(data, type=_struct_of(tuple(wanted)))
        values = {name: value for name, value in msgspec.structs.asdict(struct).items() if value}
    return values


@cache
def _struct_of(names: tuple[str, ...]) -> type[msgspec.Struct]:
    return msgspec.defstruct("Wanted", [(name, msgspec.Raw, msgspec.Raw()) for name in names])


def _loose_json_fields(data: Buffer, wanted: WantedFields) -> Fields | None:
    """Reads what servers accept beyond JSON: ComfyUI's workflows have NaN, and Ollama ignores trailing text."""
    if len(data) > MAX_LOOSE_BYTES:
        return None
    text = bytes(data).decode("utf-8-sig", "replace").lstrip()
    try:
        document, _ = json.JSONDecoder().raw_decode(text)
        if not isinstance(document, dict):
            return None
        values = {name: json.dumps(value).encode() for name, value in document.items() if name.lower() in wanted}
    except (ValueError, RecursionError):
        return None
    return _select(values, wanted)


def _form_fields(data: Buffer, delimiter: bytes, wanted: WantedFields) -> Fields | None:
    """Reads the text parts of a multipart form. `model` may come after the file."""
    fields = {}
    has_text = False
    start = data.find(delimiter)
    for _ in range(MAX_FORM_PARTS):
        end = data.find(b"\r\n" + delimiter, start + len(delimiter))
        if start < 0 or end < 0:
            break
        head = bytes(data[start : min(end, start + MAX_PART_HEAD_BYTES)]).partition(b"\r\n\r\n")[0]
        if name := _name_of_text_part(head):
            has_text = True
            if limit := wanted.get(name.lower()):
                value_start = start + len(head) + len(b"\r\n\r\n")
                value = bytes(data[value_start : min(end, value_start + limit)])
                fields[name] = msgspec.json.encode(value.decode(errors="replace"))
        start = end + len(b"\r\n")
    return fields if has_text else None


def _name_of_text_part(head: bytes) -> str | None:
    """Returns the name of a form's part, unless the part is a file."""
    name = re.search(rb'[; ]name="?([\w-]+)', head)
    if name is None or b"filename" in head:
        return None
    return name[1].decode()

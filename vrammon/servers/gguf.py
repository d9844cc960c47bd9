"""How much memory a GGUF model takes beyond its weights, from the metadata at the head of its file."""

import os
import re
import struct
from collections.abc import Mapping
from contextlib import suppress
from typing import BinaryIO

Metadata = Mapping[str, object]

NUMBERS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))  # by GGUF's type code
TEXT, ARRAY = 8, 9
MOST_KEYS, MOST_ITEMS, LONGEST_TEXT = 200, 10_000, 2**20
CACHE_BYTES_PER_VALUE = 2
SHARD = re.compile(r"-00001(-of-([0-9]{5})\.gguf)$")


def trained_context(metadata: Metadata) -> int:
    return _number(metadata, "context_length")


def layers(metadata: Metadata) -> int:
    return _number(metadata, "block_count")


def cache_bytes(metadata: Metadata, context: int) -> int:
    """It overstates sliding-window, hybrid and quantised caches."""
    heads = _number(metadata, "attention.head_count")
    head_length = _number(metadata, "embedding_length") // heads if heads else 0
    lengths = sum(_number(metadata, f"attention.{part}_length") or head_length for part in ("key", "value"))
    per_token = layers(metadata) * (_number(metadata, "attention.head_count_kv") or heads) * lengths
    return per_token * max(0, min(context, trained_context(metadata) or context)) * CACHE_BYTES_PER_VALUE


def read_file(path: str) -> tuple[int, Metadata] | None:
    """Its size, with that of its other shards, and its metadata. None if it cannot be seen from here. This blocks."""
    if not os.path.isfile(path):
        return None
    shard, metadata = SHARD.search(path), dict[str, object]()
    shards = [SHARD.sub(rf"-{number:05}\1", path) for number in range(1, int(shard[2]) + 1)] if shard else [path]
    try:
        size = sum(map(os.path.getsize, shards))
        with open(path, "rb") as file, suppress(struct.error, ValueError, KeyError, RecursionError):
            magic, _version, _tensors, count = struct.unpack("<4sIQQ", file.read(24))
            for _ in range(min(count, MOST_KEYS) if magic == b"GGUF" else 0):
                if (key := str(_value(file, TEXT))).startswith("tokenizer."):  # these come last, and are long
                    break
                metadata[key] = _value(file, _unpack(file, "I"))
    except OSError:
        return None
    return size, metadata


def _number(metadata: Metadata, name: str) -> int:
    value = metadata.get(f"{metadata.get('general.architecture')}.{name}")
    values = value if isinstance(value, list) else [value]  # some give one for each layer
    return max((each for each in values if isinstance(each, int) and 0 < each < 2**32), default=0)


def _unpack(file: BinaryIO, form: str) -> int:
    number: int = struct.unpack(f"<{form}", file.read(struct.calcsize(f"<{form}")))[0]
    return number


def _value(file: BinaryIO, code: int) -> object:
    if code == TEXT:
        return file.read(min(_unpack(file, "Q"), LONGEST_TEXT)).decode(errors="replace")
    if code == ARRAY:
        item_code, count = _unpack(file, "I"), _unpack(file, "Q")
        return [_value(file, item_code) for _ in range(min(count, MOST_ITEMS))]
    return _unpack(file, NUMBERS[code])

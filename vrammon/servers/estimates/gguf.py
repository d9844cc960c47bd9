"""Reads the header of a GGUF file: its metadata, and the size of each tensor.

The format is described in ggml's docs/gguf.md.
"""

import os
import re
import struct
from contextlib import suppress
from functools import lru_cache
from itertools import pairwise
from typing import BinaryIO, NamedTuple

NUMBERS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))  # By GGUF's type code.
TEXT = 8
ARRAY = 9
SHARD = re.compile(r"-00001(-of-([0-9]{5})\.gguf)$")

# These limits are several times what the largest models have, and bound the work on a damaged file.
MOST_KEYS = 1000
MOST_TENSORS = 20_000
MOST_DIMENSIONS = 4
MOST_ITEMS = 2_000_000
# Names and arrays of a layer's settings are shorter than this. Templates and vocabularies are skipped.
LONGEST_KEPT = 1024
# Skipping a vocabulary takes about 0.1 s, so the latest headers are kept.
REMEMBERED_FILES = 8
EXPERTS = re.compile(r"blk\.([0-9]{1,4})\.ffn_\w+_(?:ch)?exps\.")


class Header(NamedTuple):
    size: int  # The bytes of all its shards.
    metadata: dict[str, object]
    tensors: dict[str, int]  # The bytes of each tensor outside the layers, by its name.
    expert_bytes: dict[int, int]  # The bytes of each layer's experts, by the layer's number.
    vocabulary: int = 0


def read_model(path: str) -> Header | None:
    """Reads the headers of all of a model's shards. Returns None if one cannot be read. This blocks."""
    shards = [path]
    if match := SHARD.search(path):
        shards += [SHARD.sub(rf"-{number:05}\1", path) for number in range(2, int(match[2]) + 1)]
    # To open a pipe or a device could block for ever.
    if not all(map(os.path.isfile, shards)):
        return None
    try:
        headers = [_read_file(shard, os.path.getsize(shard), os.path.getmtime(shard)) for shard in shards]
    except OSError:
        return None
    tensors: dict[str, int] = {}
    expert_bytes: dict[int, int] = {}
    for header in headers:
        tensors |= header.tensors
        for layer, size in header.expert_bytes.items():
            expert_bytes[layer] = expert_bytes.get(layer, 0) + size
    return headers[0]._replace(size=sum(each.size for each in headers), tensors=tensors, expert_bytes=expert_bytes)


@lru_cache(REMEMBERED_FILES)
def _read_file(path: str, size: int, modified_at: float) -> Header:
    """Reads one file. A damaged header gives what came before the damage. `modified_at` only keys the cache."""
    header = Header(size, {}, {}, {})
    with open(path, "rb") as file, suppress(struct.error, ValueError, KeyError, OverflowError, RecursionError):
        magic, _version, tensor_count, key_count = struct.unpack("<4sIQQ", file.read(24))
        if magic != b"GGUF":
            return header
        for _ in _counting(key_count, MOST_KEYS):
            key = str(_value(file, TEXT))
            value = _value(file, _number(file, "I"))
            if key == "tokenizer.ggml.tokens" and isinstance(value, list | range):
                header = header._replace(vocabulary=len(value))
            elif not key.startswith("tokenizer."):
                header.metadata[key] = value
        for name, tensor_bytes in _tensor_sizes(file, tensor_count, size):
            if match := EXPERTS.match(name):
                layer = int(match[1])
                header.expert_bytes[layer] = header.expert_bytes.get(layer, 0) + tensor_bytes
            elif not name.startswith("blk."):
                header.tensors[name] = tensor_bytes
    return header


def _tensor_sizes(file: BinaryIO, count: int, file_bytes: int) -> list[tuple[str, int]]:
    """Takes each tensor's size from the offset of the next one, which needs no table of quantisations."""
    starts = []
    for _ in _counting(count, MOST_TENSORS):
        name = str(_value(file, TEXT))
        for _ in _counting(_number(file, "I"), MOST_DIMENSIONS):
            _number(file, "Q")
        _type_code = _number(file, "I")
        starts.append((_number(file, "Q"), name))
    data_bytes = file_bytes - file.tell()
    if any(start > data_bytes for start, _ in starts):
        raise ValueError("the file is cut short")
    bounds = [*sorted(starts), (data_bytes, "")]
    return [(name, end - start) for (start, name), (end, _) in pairwise(bounds)]


def _value(file: BinaryIO, code: int) -> object:
    """Reads a value. A long text becomes None, and a long array a range of its length."""
    if code == TEXT:
        length = _number(file, "Q")
        if length <= LONGEST_KEPT:
            return file.read(length).decode(errors="replace")
        file.seek(length, os.SEEK_CUR)
        return None
    if code != ARRAY:
        return _number(file, NUMBERS[code])
    item_code = _number(file, "I")
    items = _counting(_number(file, "Q"), MOST_ITEMS)
    if len(items) <= LONGEST_KEPT:
        return [_value(file, item_code) for _ in items]
    if item_code == TEXT:
        for _ in items:
            file.seek(int.from_bytes(file.read(8), "little"), os.SEEK_CUR)
    else:
        file.seek(len(items) * struct.calcsize(f"<{NUMBERS[item_code]}"), os.SEEK_CUR)
    return items


def _number(file: BinaryIO, form: str) -> int:
    number: int = struct.unpack(f"<{form}", file.read(struct.calcsize(f"<{form}")))[0]
    return number


def _counting(count: int, most: int) -> range:
    if count > most:
        raise ValueError("the header is damaged")
    return range(count)

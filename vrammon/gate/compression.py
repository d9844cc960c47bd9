"""Decompresses a copy of a request's body, up to a limit. The server still gets the body as it came."""

import zlib

import zstandard

from vrammon.gate.fields import Buffer
from vrammon.values.text import MIB

MAX_DECOMPRESSED_BYTES = 20 * MIB  # Ollama accepts no more in zstd. A few KiB of input can expand to gigabytes.


def decompress(data: Buffer, content_encoding: str) -> Buffer:
    """Returns the plain body, cut at the limit. Raises ValueError if the data is not in that encoding."""
    match content_encoding.lower():
        case "gzip" | "x-gzip" | "deflate":
            return _from_zlib(data)
        case "zstd":
            return _from_zstd(data)
    return data


def _from_zlib(data: Buffer) -> bytes:
    decompressor = zlib.decompressobj(zlib.MAX_WBITS + 32)  # With 32 added, it takes gzip's header or zlib's.
    try:
        return decompressor.decompress(data, MAX_DECOMPRESSED_BYTES)
    except zlib.error:
        raise ValueError("the body is not in gzip or deflate") from None


def _from_zstd(data: Buffer) -> bytes:
    try:
        with zstandard.ZstdDecompressor().stream_reader(memoryview(data), read_across_frames=True) as reader:
            return reader.read(MAX_DECOMPRESSED_BYTES)
    except zstandard.ZstdError:
        raise ValueError("the body is not in zstd") from None

"""The body of a request that may have to wait. A large one waits in an unlinked file, since RAM may be short."""

import asyncio
import json
import mmap
import os
import re
import tempfile
import zlib
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any, TypeVar

import msgspec
from aiohttp import web

from vrammon.plumbing.log import Fault
from vrammon.plumbing.threads import off_loop
from vrammon.values.text import GIB, MIB

MAX_BODY_BYTES, MAX_TOTAL_BYTES = 128 * MIB, GIB
IN_RAM_BYTES, IN_RAM_TOTAL_BYTES = MIB, 4 * MIB
CHUNK_BYTES = 64 * 1024
MAX_FIELD_BYTES = 16 * 1024  # a model's name and its options are shorter
MAX_INFLATED_BYTES = 16 * MIB
MAX_LOOSE_BYTES = MIB  # reading these makes an object of every value
UPLOAD_PATIENCE_S = 60.0
MOST_PARTS = 1000

T = TypeVar("T")
Fields = dict[str, bytes]


class TooMuch(Exception):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


class Bodies:
    """What all the gates' bodies may take together."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.total, self.in_ram = folder, 0, 0
        self._turn = asyncio.Lock()
        self.fault = Fault(
            "cannot keep a request's body; it passes without room being made", "bodies can be kept again"
        )

    async def off_loop(self, call: Callable[..., T], *arguments: Any) -> T:
        """One at a time: each thread keeps memory of its own, and a mapped file counts as resident."""
        async with self._turn:
            return await off_loop(call)(*arguments)

    @contextmanager
    def of(self, request: web.BaseRequest) -> Iterator["Body"]:
        body = Body(self, request)
        try:
            body.claim(request.content_length or 0)
            yield body
        finally:
            body.close()


class Body:
    def __init__(self, bodies: Bodies, request: web.BaseRequest) -> None:
        self._bodies, self._request = bodies, request
        self._claimed = self._on_disk = 0
        self._file: IO[bytes] | None = None
        self._tail = bytearray()  # what is not in the file
        self.is_whole = False

    def claim(self, size: int) -> None:
        if size > MAX_BODY_BYTES:
            raise TooMuch(413, f"a request that names a model may have {MAX_BODY_BYTES // MIB} MiB at most")
        if size > self._claimed:
            if self._bodies.total + size - self._claimed > MAX_TOTAL_BYTES:
                raise TooMuch(503, f"the requests at the gates have {MAX_TOTAL_BYTES // GIB} GiB together, the most")
            self._bodies.total, self._claimed = self._bodies.total + size - self._claimed, size

    async def read(self) -> None:
        content, bodies = self._request.content, self._bodies
        while not content.at_eof():
            async with asyncio.timeout(UPLOAD_PATIENCE_S):
                chunk = await content.readany()
            self.claim(self._on_disk + len(self._tail) + len(chunk))
            self._tail += chunk
            bodies.in_ram, chunk = bodies.in_ram + len(chunk), b""
            if self._file or self._claimed > IN_RAM_BYTES or bodies.in_ram > IN_RAM_TOTAL_BYTES:
                try:
                    await bodies.off_loop(self._write_out, self._tail)
                except OSError as error:
                    return bodies.fault.report(f"{bodies.folder}: {error.strerror}")
                bodies.fault.report(None)
                self._on_disk, bodies.in_ram = self._on_disk + len(self._tail), bodies.in_ram - len(self._tail)
                self._tail = bytearray()
        self.is_whole = True
        return None

    async def fields(self) -> Fields:
        if not self.is_whole:
            return {}
        if self._file or "Content-Encoding" in self._request.headers:
            return await self._bodies.off_loop(self._fields_off_the_loop)
        return _fields(self._tail, self._request.headers.get("Content-Type", ""))

    @property
    def is_empty(self) -> bool:
        return not self._claimed

    def to_send(self) -> bytes | AsyncIterator[bytes] | None:
        """As often as it is needed, if it is whole."""
        return self._chunks() if self._file or not self.is_whole else bytes(self._tail) or None

    def close(self) -> None:
        self._bodies.total, self._bodies.in_ram = (
            self._bodies.total - self._claimed,
            self._bodies.in_ram - len(self._tail),
        )
        self._claimed, self._tail = 0, bytearray()
        if self._file:
            self._file.close()

    def _write_out(self, data: bytearray) -> None:
        if self._file is None:
            self._bodies.folder.mkdir(parents=True, exist_ok=True)
            self._file = tempfile.TemporaryFile(dir=self._bodies.folder, buffering=0)  # noqa: SIM115
        rest = memoryview(data)
        while rest:
            rest = rest[self._file.write(rest) :]

    def _fields_off_the_loop(self) -> Fields:
        headers = self._request.headers
        with suppress(zlib.error, OSError, ValueError):
            data = mmap.mmap(self._file.fileno(), 0, prot=mmap.PROT_READ) if self._file else self._tail
            if headers.get("Content-Encoding", "").lower() in ("gzip", "deflate"):
                data = bytearray(zlib.decompressobj(zlib.MAX_WBITS + 32).decompress(data, MAX_INFLATED_BYTES))
            return _fields(data, headers.get("Content-Type", ""))
        return {}

    async def _chunks(self) -> AsyncIterator[bytes]:
        for offset in range(0, self._on_disk, CHUNK_BYTES) if self._file else ():
            assert self._file
            yield await self._bodies.off_loop(
                os.pread, self._file.fileno(), min(CHUNK_BYTES, self._on_disk - offset), offset
            )
        yield bytes(self._tail)
        async for chunk in self._request.content.iter_any():
            yield chunk


def _fields(data: bytearray | mmap.mmap, content_type: str) -> Fields:
    """Servers take JSON whatever it is called. In a form, `model` may follow the file."""
    if boundary := re.match(r'multipart/form-data;.*?boundary="?([^";]+)', content_type, re.IGNORECASE):
        return _form_fields(data, b"--" + boundary[1].strip().encode(errors="replace"))
    try:
        values = msgspec.json.decode(data, type=dict[str, msgspec.Raw])
    except (msgspec.DecodeError, ValueError, RecursionError):
        return _loose_fields(data) if len(data) <= MAX_LOOSE_BYTES else {}
    return {name: bytes(memoryview(value)[:MAX_FIELD_BYTES]) for name, value in values.items()}


def _loose_fields(data: bytearray | mmap.mmap) -> Fields:
    """Servers take more than JSON: ComfyUI's workflows have NaN, and Ollama ignores whatever follows the object."""
    with suppress(ValueError, RecursionError, AttributeError):
        values, _ = json.JSONDecoder().raw_decode(bytes(data).decode("utf-8-sig", "replace").lstrip())
        return {name: json.dumps(value).encode()[:MAX_FIELD_BYTES] for name, value in values.items()}
    return {}


def _form_fields(data: bytearray | mmap.mmap, boundary: bytes) -> Fields:
    fields, start = {}, data.find(boundary)
    for _ in range(MOST_PARTS):
        if start < 0 or (end := data.find(b"\r\n" + boundary, start + len(boundary))) < 0:
            break
        head, _, value = bytes(data[start : min(end, start + MAX_FIELD_BYTES)]).partition(b"\r\n\r\n")
        if b"filename" not in head and (name := re.search(rb'[; ]name="?([\w-]+)', head)):
            fields[name[1].decode()] = msgspec.json.encode(value.decode(errors="replace"))
        start = end + 2
    return fields

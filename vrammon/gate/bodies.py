"""Keeps the body of a request that may have to wait. A large one waits in an unlinked file, since RAM may be short."""

import asyncio
import mmap
import os
import tempfile
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, TypeVar

from aiohttp import web

from vrammon.gate.compression import decompress
from vrammon.gate.fields import Buffer, Fields, read_fields
from vrammon.plumbing.log import Fault
from vrammon.plumbing.threads import off_loop
from vrammon.servers.calls import WantedFields
from vrammon.values.text import GIB, MIB

MAX_BODY_BYTES = 128 * MIB  # This holds a chat with many images, or hours of compressed speech.
MAX_TOTAL_BYTES = GIB  # Of all bodies together, so that waiting requests cannot fill the disk.
IN_RAM_BYTES = MIB  # Most prompts are smaller, and never touch the disk.
IN_RAM_TOTAL_BYTES = 4 * MIB  # Of all bodies together. Beyond it, small bodies go to files too.
CHUNK_BYTES = 64 * 1024  # Of one read. It is small, because many uploads add up.
UPLOAD_PATIENCE_S = 60.0  # A client that pauses for longer loses its share of the limits.

T = TypeVar("T")


class LimitExceeded(Exception):
    """A body is too large, alone or with the others. `status` is the HTTP status for its client."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


class BodyStore:
    """Counts the bytes that the bodies at all the gates take together."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.claimed_bytes = 0
        self.bytes_in_ram = 0
        self.fault = Fault(
            "cannot keep a request's body; it passes without room being made", "bodies can be kept again"
        )
        self._lock = asyncio.Lock()

    async def off_loop(self, call: Callable[..., T], *arguments: Any) -> T:
        """Runs a blocking call in a thread."""
        # Calls run one at a time, because each thread keeps memory of its own and a mapped file counts as resident.
        async with self._lock:
            return await off_loop(call)(*arguments)

    @contextmanager
    def open(self, request: web.BaseRequest) -> Iterator["Body"]:
        """Yields the request's body, still unread. Raises LimitExceeded if its declared length is too large."""
        body = Body(self, request)
        try:
            body.claim(request.content_length or 0)
            yield body
        finally:
            body.close()


class Body:
    """The body of one request. Its start may be in a file, and what follows is in RAM."""

    def __init__(self, store: BodyStore, request: web.BaseRequest) -> None:
        self._store = store
        self._request = request
        self._claimed_bytes = 0
        self._file: IO[bytes] | None = None
        self._bytes_in_file = 0
        self._buffer = bytearray()
        self._is_whole = False

    @property
    def is_empty(self) -> bool:
        return self._claimed_bytes == 0

    def claim(self, size: int) -> None:
        """Raises the body's share of the limits to `size` bytes, or raises LimitExceeded."""
        if size > MAX_BODY_BYTES:
            raise LimitExceeded(413, f"a request that names a model may have {MAX_BODY_BYTES // MIB} MiB at most")
        growth = size - self._claimed_bytes
        if growth <= 0:
            return
        if self._store.claimed_bytes + growth > MAX_TOTAL_BYTES:
            raise LimitExceeded(503, f"the requests at the gates have {MAX_TOTAL_BYTES // GIB} GiB together, the most")
        self._store.claimed_bytes += growth
        self._claimed_bytes = size

    async def read(self) -> None:
        """Reads the body from the client. If the disk fails, the rest is left unread, to be streamed later."""
        while not self._request.content.at_eof():
            await self._read_chunk()
            if self._belongs_in_file():
                try:
                    await self._move_buffer_to_file()
                except OSError as error:
                    self._store.fault.report(f"{self._store.folder}: {error.strerror}")
                    return
                self._store.fault.report(None)
        self._is_whole = True

    async def fields(self, wanted: WantedFields) -> Fields | None:
        """Returns the wanted top-level fields, or None if the body cannot be read."""
        if not self._is_whole:
            return None
        if self._file or "Content-Encoding" in self._request.headers:
            return await self._store.off_loop(self._read_fields, wanted)
        return self._read_fields(wanted)

    def to_send(self) -> bytes | AsyncIterator[bytes] | None:
        """Returns the body for the server. A body that was read whole can be sent more than once."""
        if self._file or not self._is_whole:
            return self._chunks()
        return bytes(self._buffer) or None

    def close(self) -> None:
        """Frees the body's memory and file, and its share of the limits."""
        self._store.claimed_bytes -= self._claimed_bytes
        self._claimed_bytes = 0
        self._clear_buffer()
        if self._file:
            self._file.close()

    async def _read_chunk(self) -> None:
        async with asyncio.timeout(UPLOAD_PATIENCE_S):
            chunk = await self._request.content.readany()
        self.claim(self._bytes_in_file + len(self._buffer) + len(chunk))
        self._buffer += chunk
        self._store.bytes_in_ram += len(chunk)

    def _belongs_in_file(self) -> bool:
        if self._file or self._claimed_bytes > IN_RAM_BYTES:
            return True
        return self._store.bytes_in_ram > IN_RAM_TOTAL_BYTES

    async def _move_buffer_to_file(self) -> None:
        await self._store.off_loop(self._append_to_file, self._buffer)
        self._bytes_in_file += len(self._buffer)
        self._clear_buffer()

    def _clear_buffer(self) -> None:
        self._store.bytes_in_ram -= len(self._buffer)
        self._buffer = bytearray()  # A thread may still be using the old one.

    def _append_to_file(self, data: bytearray) -> None:
        if self._file is None:
            self._store.folder.mkdir(parents=True, exist_ok=True)
            self._file = tempfile.TemporaryFile(dir=self._store.folder, buffering=0)  # noqa: SIM115
        rest = memoryview(data)
        while rest:
            written = self._file.write(rest)
            rest = rest[written:]

    def _read_fields(self, wanted: WantedFields) -> Fields | None:
        headers = self._request.headers
        try:
            data = decompress(self._contents(), headers.get("Content-Encoding", ""))
        except (OSError, ValueError):
            return None
        return read_fields(data, headers.get("Content-Type", ""), wanted)

    def _contents(self) -> Buffer:
        """Returns a whole body without copying it."""
        if self._file:
            return mmap.mmap(self._file.fileno(), 0, prot=mmap.PROT_READ)
        return self._buffer

    async def _chunks(self) -> AsyncIterator[bytes]:
        """Yields what is in the file, then what is in RAM, and then what the client has yet to send."""
        if self._file:
            for offset in range(0, self._bytes_in_file, CHUNK_BYTES):
                size = min(CHUNK_BYTES, self._bytes_in_file - offset)
                yield await self._store.off_loop(os.pread, self._file.fileno(), size, offset)
        yield bytes(self._buffer)
        async for chunk in self._request.content.iter_any():
            yield chunk

"""The body of a request that may have to wait. A large one waits in an unlinked file, since RAM may be short."""

import asyncio
import mmap
import os
import tempfile
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any, TypeVar

from aiohttp import web

from vrammon.gate.compression import decompress
from vrammon.gate.fields import Buffer, Fields, read_fields
from vrammon.plumbing.log import Fault
from vrammon.plumbing.threads import off_loop
from vrammon.servers.calls import WantedFields
from vrammon.values.text import GIB, MIB

MAX_BODY_BYTES, MAX_TOTAL_BYTES = 128 * MIB, GIB
IN_RAM_BYTES, IN_RAM_TOTAL_BYTES = MIB, 4 * MIB
CHUNK_BYTES = 64 * 1024
UPLOAD_PATIENCE_S = 60.0

T = TypeVar("T")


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

    async def fields(self, wanted: WantedFields) -> Fields | None:
        if not self.is_whole:
            return None
        if self._file or "Content-Encoding" in self._request.headers:
            return await self._bodies.off_loop(self._fields_off_the_loop, wanted)
        return read_fields(self._tail, self._request.headers.get("Content-Type", ""), wanted)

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

    def _fields_off_the_loop(self, wanted: WantedFields) -> Fields | None:
        headers = self._request.headers
        with suppress(OSError, ValueError):
            data: Buffer = mmap.mmap(self._file.fileno(), 0, prot=mmap.PROT_READ) if self._file else self._tail
            data = decompress(data, headers.get("Content-Encoding", ""))
            return read_fields(data, headers.get("Content-Type", ""), wanted)
        return None

    async def _chunks(self) -> AsyncIterator[bytes]:
        for offset in range(0, self._on_disk, CHUNK_BYTES) if self._file else ():
            assert self._file
            yield await self._bodies.off_loop(
                os.pread, self._file.fileno(), min(CHUNK_BYTES, self._on_disk - offset), offset
            )
        yield bytes(self._tail)
        async for chunk in self._request.content.iter_any():
            yield chunk

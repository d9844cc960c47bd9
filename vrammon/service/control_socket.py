"""The Unix socket, through which commands ask and act. Its file permissions are its only guard."""

import asyncio
import fcntl
import os
import socket
import struct
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path

import msgspec

from vrammon.control import messages
from vrammon.control.messages import Ask, Done, Reply
from vrammon.machine.files import THIS_MACHINE
from vrammon.machine.identity import command_of, parent_of
from vrammon.monitor.loader import load_by_name
from vrammon.plumbing.log import Fault, log
from vrammon.plumbing.tasks import Tasks
from vrammon.service.face import Service
from vrammon.settings import places
from vrammon.values.demands import Amend, PinOrder, Refresh
from vrammon.values.launches import Answer, Request

MAX_CONNECTIONS = 128
MAX_QUEUED = 100  # so that a long queue leaves room for `status` and `unload`
PATIENCE_S = 5.0
RETRY_S = 5.0
OVERVIEW_EVENTS, OVERVIEW_POINTS = 50, 120


class AlreadyRunning(Exception):
    pass


class ControlSocket:
    def __init__(self, path: Path, service: Service) -> None:
        self._path, self._service = path, service
        self._held, self._tasks = ExitStack(), Tasks()
        self._socket: socket.socket | None = None
        self._server: asyncio.Server | None = None
        self._connections = 0
        self._fault = Fault("cannot open the control socket; trying again", "the control socket is open")

    def claim(self) -> None:
        """Before anything else starts: two daemons would each evict for the same shortage."""
        try:
            self._socket = self._bind()
            self._fault.report(None)
        except BlockingIOError:
            raise AlreadyRunning(f"another vrammon is already running on {self._path}") from None
        except OSError as error:
            self._fault.report(f"{self._path}: {error.strerror or error}")

    def serve(self) -> None:
        self._tasks.start(self._serve())

    async def stop_serving(self) -> None:
        if self._server:
            self._server.close()
        await self._tasks.stop()

    def release(self) -> None:
        self._held.close()

    def _bind(self) -> socket.socket:
        with ExitStack() as stack:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            lock = os.open(f"{self._path}.lock", os.O_CREAT | os.O_RDWR, 0o600)
            stack.callback(os.close, lock)
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if self._path.is_socket():  # left by a daemon that was killed
                self._path.unlink()
            listening = stack.enter_context(socket.socket(socket.AF_UNIX))
            listening.bind(str(self._path))
            stack.callback(self._path.unlink, missing_ok=True)
            self._path.chmod(0o660)
            listening.listen(MAX_CONNECTIONS)
            self._held.enter_context(stack.pop_all())
        return listening

    async def _serve(self) -> None:
        while self._socket is None:
            await asyncio.sleep(RETRY_S)
            with suppress(AlreadyRunning):
                self.claim()
        self._server = await asyncio.start_unix_server(self._accept, sock=self._socket, limit=messages.MAX_ASK_BYTES)
        log.info("taking commands", socket=str(self._path))

    def _accept(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._tasks.start(self._converse(reader, writer))

    async def _converse(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        def send(reply: Reply) -> None:
            if not writer.is_closing():
                writer.write(msgspec.json.encode(reply) + b"\n")

        self._connections += 1
        try:
            if self._connections > MAX_CONNECTIONS:
                send(messages.Refused(f"more than {MAX_CONNECTIONS} commands are connected"))
            else:
                await self._take_request(reader, writer, send)
            writer.close()
            await asyncio.wait_for(writer.wait_closed(), PATIENCE_S)
        except OSError:
            pass  # it has gone, or is too slow
        finally:
            self._connections -= 1
            if not writer.is_closing() or writer.transport.get_write_buffer_size():
                writer.transport.abort()

    async def _take_request(
        self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, send: Callable[[Reply], None]
    ) -> None:
        try:
            ask: Ask = msgspec.json.decode(await asyncio.wait_for(reader.readline(), PATIENCE_S), type=Ask)
        except (ValueError, msgspec.DecodeError, RecursionError):
            send(messages.Refused("the request is too large, or from another version of vrammon; restart the daemon"))
            return
        root, config = self._service.watcher.reader.files.root, places.config_file(self._service.config)
        configs = [config] if config else [places.user_config(), places.system_config()]
        send(messages.Greeting(root, tuple(map(os.path.abspath, configs))))
        if ask.root != root:
            return
        credentials = writer.get_extra_info("socket").getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
        answering = self._tasks.start(self._answer(ask, struct.unpack("3i", credentials)[0], send))
        hanging_up = self._tasks.start(_hang_up(reader))
        # Nothing more is evicted for a caller who has given up.
        await asyncio.wait([answering, hanging_up], return_when=asyncio.FIRST_COMPLETED)
        answering.cancel()
        hanging_up.cancel()

    async def _answer(self, ask: Ask, pid: int, send: Callable[[Reply], None]) -> None:
        service, watcher, caller = self._service, self._service.watcher, command_of(pid)
        store = watcher.store
        match ask:
            case messages.AskStatus():
                await watcher.ask(Refresh())
                hidden = watcher.scans.last.denied if watcher.scans.last else 0
                send(msgspec.structs.replace(self._overview(), hidden_processes=hidden, trends={}))
            case messages.AskOverview():
                send(self._overview())
            case messages.AskHistory():
                send(Done(receipts=tuple(store.receipts), events=tuple(store.other_events), loads=tuple(store.loads)))
            case messages.AskModels():
                send(Done(models=await watcher.known_models()))
            case messages.AskRoom(request=Request(wait_s=wait_s)) if wait_s and self._connections > MAX_QUEUED:
                send(messages.Refused(f"the queue is full, with {MAX_QUEUED} commands"))
            case messages.AskRoom(request=wish) | messages.AskRemoval(removal=wish):
                send(Done(answer=await watcher.ask(wish, lambda text: send(messages.Progress(text)), caller)))
            case messages.AskLoad(name=name):
                send(Done(answer=await load_by_name(watcher, name, lambda text: send(messages.Progress(text)))))
            case messages.GiveOrder(order=Amend(child=child) as order) if child:
                own_child = command_of(child.pid) if parent_of(THIS_MACHINE, child.pid) == pid else None
                send(Done(answer=await watcher.order(msgspec.structs.replace(order, child=own_child), caller)))
            case messages.GiveOrder(order=order):
                if isinstance(order, PinOrder):  # Its model may not be loaded, or not yet listed.
                    await asyncio.gather(watcher.ask(Refresh(patiently=True)), watcher.connections.list_catalogues())
                send(Done(answer=await watcher.order(order, caller)))
            case messages.AskReload():
                refusal = await asyncio.shield(service.reload())
                send(Done(answer=Answer(refusal=(refusal,) if refusal else ())))

    def _overview(self) -> Done:
        store = self._service.watcher.store
        return Done(
            status=self._service.status(),
            receipts=tuple(store.receipts[-OVERVIEW_EVENTS:]),
            events=tuple(store.other_events[-OVERVIEW_EVENTS:]),
            loads=tuple(store.loads[-OVERVIEW_EVENTS:]),
            trends=self._service.trend.ages(OVERVIEW_POINTS),
        )


async def _hang_up(reader: asyncio.StreamReader) -> None:
    with suppress(OSError):
        await reader.read(1)

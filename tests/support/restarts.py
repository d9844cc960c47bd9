"""Clients that notice whatever a stop or a restart does to them. None of them tries again."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from http.client import HTTPConnection, HTTPException
from urllib.parse import urlsplit

from tests.support.waiting import PATIENCE_S, eventually

WAITING_FOR_ANSWERS = "stopping when no answer is running; a second signal stops at once"
LAST_LINE = b'{"done":true}\n'


def connection_to(gate):
    return HTTPConnection(urlsplit(gate).netloc, timeout=PATIENCE_S)


def _in_a_thread(function):
    """The thread is in the caller's network namespace."""
    pool = ThreadPoolExecutor(1)
    future = pool.submit(function)
    pool.shutdown(wait=False)
    return future


class Chat:
    """An answer that a stand-in for Ollama streams through a gate, until `finish`."""

    def __init__(self, ollama, gate):
        self._ollama = ollama
        self._may_end = threading.Event()
        self._has_begun = threading.Event()
        ollama.overrides["/api/chat"] = self._stream
        self._reading = _in_a_thread(lambda: self._read(gate))
        eventually(lambda: self._has_begun.is_set() or self._reading.done())
        assert self._has_begun.is_set()

    @property
    def is_whole(self):
        """Waits for the answer's end."""
        return self._reading.result(PATIENCE_S)

    def finish(self):
        self._may_end.set()
        return self

    def _stream(self, handler):
        def send(data):
            handler.wfile.write(b"%x\r\n%s\r\n" % (len(data), data))

        handler.wfile.write(b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n")
        send(b'{"done":false}\n')
        while not self._may_end.wait(0.05) and not self._ollama.closing.is_set():
            send(b'{"done":false}\n')
        send(LAST_LINE)
        send(b"")

    def _read(self, gate):
        with closing(connection_to(gate)) as connection:
            connection.request("POST", "/api/chat", json.dumps({"model": "chat"}))
            reply = connection.getresponse()
            reply.readline()
            self._has_begun.set()
            try:
                return reply.read().endswith(LAST_LINE)
            except (OSError, HTTPException):
                return False


class Poller:
    """Asks a gate every 50 ms, on a new connection each time or on one that it keeps."""

    def __init__(self, gate, *, keeps_alive=False):
        self.answered = 0
        self.failures = []
        self._keeps_alive = keeps_alive
        self._is_done = threading.Event()
        self._polling = _in_a_thread(lambda: self._poll(gate))
        self.wait_for_more()

    def wait_for_more(self):
        target = self.answered + 3
        eventually(lambda: self.answered >= target)

    def close(self):
        self._is_done.set()
        self._polling.result()

    def _poll(self, gate):
        with closing(connection_to(gate)) as connection:
            while not self._is_done.wait(0.05):
                try:
                    connection.request("GET", "/api/version")
                    reply = connection.getresponse()
                    reply.read()
                    assert reply.status == 200
                    self.answered += 1
                except (OSError, HTTPException) as error:
                    self.failures.append(error)
                    connection.close()
                if not self._keeps_alive:
                    connection.close()

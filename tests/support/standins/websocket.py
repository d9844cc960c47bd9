"""The server's end of a WebSocket, for stand-ins that exchange short texts."""

import base64
import hashlib

GUID = "258EAFA5-E914-47DA-95CA-C5AB0DC85B11"  # RFC 6455, 1.3.
TEXT = 1
CLOSE = 8
PING = 9
PONG = 10
LONGER = 126  # In place of a length, this says that two bytes of length follow.


class WebSocket:
    def __init__(self, handler):
        self._handler = handler
        accept = base64.b64encode(hashlib.sha1((handler.headers["Sec-WebSocket-Key"] + GUID).encode()).digest())
        handler.close_connection = True
        head = b"HTTP/1.1 101 Switching Protocols\r\nUpgrade: websocket\r\nConnection: Upgrade\r\n"
        handler.wfile.write(head + b"Sec-WebSocket-Accept: " + accept + b"\r\n\r\n")

    def __iter__(self):
        """Yields the client's texts until it closes."""
        read = self._handler.rfile.read
        while len(head := read(2)) == 2:
            length = head[1] & 0x7F
            if length == LONGER:
                length = int.from_bytes(read(2))
            mask = read(4)
            data = bytes(byte ^ mask[index % 4] for index, byte in enumerate(read(length)))
            kind = head[0] & 0x0F
            if kind == CLOSE:
                self._send_frame(CLOSE, data)
                return
            if kind == PING:
                self._send_frame(PONG, data)
            else:
                yield data.decode()

    def send(self, text):
        self._send_frame(TEXT, text.encode())

    def _send_frame(self, kind, data):
        assert len(data) < LONGER
        self._handler.wfile.write(bytes((0x80 | kind, len(data))) + data)

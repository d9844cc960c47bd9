"""A server with one resident model that costs as little as can be, so that what stands before it shows.

/api/chat answers at once, /api/generate streams the time 100 times a second, and /api/blobs swallows an upload.
"""

import asyncio
import json
import re
import sys
import time

CHUNKS, PERIOD_S = 1000, 0.01
RESIDENT = json.dumps({"models": [{"name": "m:latest", "size": 2**30, "size_vram": 2**30}]}).encode()


async def serve(reader, writer):
    try:
        while True:
            head = await reader.readuntil(b"\r\n\r\n")
            path, length = head.split()[1], re.search(rb"(?i)content-length: (\d+)", head)
            left = int(length[1]) if length else 0
            while left and (data := await reader.read(min(left, 2**20))):
                left -= len(data)
            if path == b"/api/generate":
                await stream(writer)
            else:
                body = RESIDENT if path == b"/api/ps" else b'{"version":"0.24.0","models":[]}'
                writer.write(b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n%s" % (len(body), body))
    except (OSError, asyncio.IncompleteReadError):
        writer.close()


async def stream(writer):
    writer.write(b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n")
    started = time.monotonic()
    for number in range(CHUNKS):
        await asyncio.sleep(started + number * PERIOD_S - time.monotonic())
        writer.write(b"15\r\n%20.6f\n\r\n" % time.monotonic())
    writer.write(b"0\r\n\r\n")


async def main(port):
    await (await asyncio.start_server(serve, "127.0.0.1", port, backlog=512)).serve_forever()


if __name__ == "__main__":
    asyncio.run(main(int(sys.argv[1])))

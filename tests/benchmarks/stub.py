"""A server that accepts everything at once, so that only the client is measured."""

import asyncio
import json
import re
import subprocess
import sys
from contextlib import contextmanager

_RECEIPT = {"id": "run_1", "request_id": "run_1", "status_url": "/v1/runs/run_1", "kind": "video"}
_BODY = json.dumps({"data": _RECEIPT}).encode()
_REPLY = b"HTTP/1.1 202 Accepted\r\nContent-Type: application/json\r\nContent-Length: %d\r\n\r\n%s"


@contextmanager
def serving():
    """Start the stub in its own process, and yield its URL."""
    with subprocess.Popen([sys.executable, __file__], stdout=subprocess.PIPE, text=True) as server:
        try:
            yield server.stdout.readline().strip()
        finally:
            server.kill()


async def _answer(reader, writer):
    try:
        while True:
            length = re.search(rb"(?i)content-length: (\d+)", await reader.readuntil(b"\r\n\r\n"))
            await reader.readexactly(int(length[1]) if length else 0)
            writer.write(_REPLY % (len(_BODY), _BODY))
    except (EOFError, ConnectionError):
        writer.close()


async def _serve():
    server = await asyncio.start_server(_answer, "127.0.0.1", 0, backlog=2048)
    print(f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}", flush=True)
    await server.serve_forever()


if __name__ == "__main__":
    asyncio.run(_serve())

"""A loopback TCP proxy that fails the way networks do."""

import asyncio
import socket
import threading
from contextlib import suppress
from urllib.parse import urlsplit


class Proxy:
    """Stands before the server at `url`. Connect to `proxy.url`, which differs only in its address."""

    def __init__(self, url):
        parts = urlsplit(url)
        self.lead_to(url)
        listener = socket.create_server(("127.0.0.1", 0))
        self.port = listener.getsockname()[1]
        login, at, _ = parts.netloc.rpartition("@")
        self.url = url.replace(parts.netloc, f"{login}{at}127.0.0.1:{self.port}", 1)
        self.connections = 0  # How many it has accepted.
        self.swallowed = 0  # In bytes.
        self.replies_cut = 0
        self._mode = "pass"
        self._marker = self._silencer = None
        self._doomed = set()  # Readers from the server, whose next reply ends their connection.
        self._writers = set()
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="proxy", daemon=True)
        self._thread.start()
        self._server = self._run(asyncio.start_server(self._serve, sock=listener))

    def lead_to(self, url):
        """Take new connections to another server. The open ones stay where they are, until `cut`."""
        parts = urlsplit(url)
        self._target = parts.hostname, parts.port

    def cut(self):
        """Break the open connections. New ones work."""
        self._run(self._cut())

    def refuse(self):
        """Break the open connections, and each new one until `restore`."""
        self._mode = "refuse"
        self.cut()

    def swallow(self, *, replies_only=False):
        """Drop traffic and close nothing. A connection that has lost bytes stays silent for good."""
        self._mode = "swallow replies" if replies_only else "swallow"

    def cut_reply_to(self, marker):
        """Let the next request with these bytes through, and break its connection in place of the reply."""
        self._marker = marker

    def swallow_from(self, marker):
        """Make one connection silent for good, from the next request with these bytes on."""
        self._silencer = marker

    def restore(self):
        self._mode, self._marker, self._silencer = "pass", None, None

    def close(self):
        self._run(self._shut_down())
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.close()

    def _run(self, coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result()

    async def _cut(self):
        while self._writers:
            self._writers.pop().transport.abort()

    async def _shut_down(self):
        self._server.close()
        self._mode = "refuse"
        while others := asyncio.all_tasks() - {asyncio.current_task()}:
            await self._cut()
            await asyncio.wait(others, timeout=0.05)

    async def _serve(self, from_client, to_client):
        self.connections += 1
        self._writers.add(to_client)
        with suppress(OSError):
            if self._mode != "refuse":
                from_server, to_server = await asyncio.open_connection(*self._target)
                self._writers.add(to_server)
                await asyncio.gather(
                    self._relay(from_client, to_server, {"swallow"}, replies=from_server),
                    self._relay(from_server, to_client, {"swallow", "swallow replies"}),
                )
                to_server.close()
        to_client.close()

    async def _relay(self, reader, writer, swallowing_modes, replies=None):
        silent = False
        with suppress(OSError):
            while data := await reader.read(256 * 1024):
                if replies and self._marker and self._marker in data:
                    self._marker = None
                    self._doomed.add(replies)
                if replies and self._silencer and self._silencer in data:
                    self._silencer, silent = None, True
                if reader in self._doomed:
                    self.replies_cut += 1
                    break
                silent = silent or self._mode in swallowing_modes
                if silent:
                    self.swallowed += len(data)
                else:
                    writer.write(data)
                    await writer.drain()
        if not silent and self._mode not in swallowing_modes:
            writer.close()

"""`run --metrics-port`: one endpoint for a command's worker processes, which is red when any has stalled.

Each worker leaves its vitals in a private folder. One that is frozen or dead shows by not doing so.
"""

from __future__ import annotations

import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from tempfile import TemporaryDirectory
from time import monotonic

import msgspec
from msgspec import Struct
from prometheus_client import CONTENT_TYPE_LATEST

from shunter.brokers.registry import Brokers
from shunter.errors import ShunterError
from shunter.operations.metrics import exposition
from shunter.operations.symptoms import age, stuck, why_braked
from shunter.runtime.heartbeat import SILENT_SECONDS, Heartbeat
from shunter.runtime.worker import Worker


class Vitals(Struct, frozen=True):
    at: float  # On the monotonic clock, which the processes of one host share.
    report: Heartbeat
    stalls: list[str]


class Pulse:
    def __init__(self, worker: Worker, folder: str, slot: str) -> None:
        self._worker = worker
        self._file = Path(folder, f"{slot}.json")
        self._standing: dict[str, tuple[int, float]] = {}
        self._braked_since: dict[str, float] = {}

    def leave_vitals(self) -> None:
        report = self._worker.report()
        draft = self._file.with_suffix(".new")
        with suppress(OSError):  # A full disk turns the endpoint red, and must not end the worker.
            draft.write_bytes(msgspec.json.encode(Vitals(monotonic(), report, list(self._stalls(report)))))
            draft.replace(self._file)

    def _stalls(self, report: Heartbeat) -> Iterator[str]:
        limits, now = self._worker.brokers.config.alerts, monotonic()
        before, self._standing = self._standing, {}
        braked = {name: reading for name, reading in report.channels.items() if reading.braked}
        self._braked_since = {name: self._braked_since.get(name, now) for name in braked}
        for name, since in self._braked_since.items():
            if now - since >= limits.down_after:
                yield f'For {age(now - since)}, the brake has paused "{name}" {why_braked(braked[name])}.'
        for name, reading in report.channels.items():
            if problem := stuck(name, reading, limits.stuck_after):
                yield f"{problem}."
            elif reading.error or (reading.held and reading.running_id is None):
                settled = sum(reading.counts.values())
                count, since = before.get(name, (settled, now))
                self._standing[name] = settled, (since := since if count == settled else now)
                if now - since > limits.down_after:
                    why = "cannot reach its broker" if reading.error else "holds messages and settles none"
                    yield f'For {age(now - since)}, "{name}" {why}.'
        for name, pump in list(self._worker.pumps.items()):
            if (asked := pump.asking_since) is not None and now - asked > limits.down_after:
                yield f'For {age(now - asked)}, "{name}" asks its broker for messages and gets no answer.'


@contextmanager
def endpoint(brokers: Brokers, host: str, port: int, workers: int) -> Iterator[str]:
    """Serve /health and /metrics, and yield the folder for the workers' `Pulse`."""

    class Server(ThreadingHTTPServer):
        address_family = socket.AF_INET6 if ":" in host else socket.AF_INET

    class Request(BaseHTTPRequestHandler):
        timeout = 10

        def do_GET(self) -> None:
            status, kind, body = _answer(self.path.partition("?")[0], brokers, folder, workers)
            with suppress(ConnectionError):
                self.send_response(status)
                self.send_header("Content-Type", kind)
                self.send_header("Content-Length", str(len(body)))
                self.end_headers()
                self.wfile.write(body)

        def log_message(self, format: str, *args: object) -> None:
            """Probes would flood the log."""

    try:
        server = Server((host, port), Request)
    except OSError as error:
        raise ShunterError(
            f"Cannot listen on {host}, port {port}: {error.strerror}. Change --metrics-port or --metrics-host."
        ) from None
    with server, TemporaryDirectory(prefix="shunter-", ignore_cleanup_errors=True) as folder:
        threading.Thread(target=server.serve_forever, name="shunter-health", daemon=True).start()
        try:
            yield folder
        finally:
            server.shutdown()


def _answer(path: str, brokers: Brokers, folder: str, workers: int) -> tuple[int, str, bytes]:
    every = [msgspec.json.decode(file.read_bytes(), type=Vitals) for file in Path(folder).glob("*.json")]
    alive = [each for each in every if monotonic() - each.at < SILENT_SECONDS]
    text = "text/plain; charset=utf-8"
    if path == "/metrics":
        return 200, CONTENT_TYPE_LATEST, exposition(brokers, [each.report for each in alive])
    if path != "/health":
        return 404, text, b"There are /health and /metrics.\n"
    stalls = [stall for each in alive for stall in each.stalls]
    if len(alive) < workers:
        stalls.append(f"{workers - len(alive)} of {workers} worker processes give no sign of life.")
    return 503 if stalls else 200, text, "".join(f"{line}\n" for line in stalls or ["ok"]).encode()

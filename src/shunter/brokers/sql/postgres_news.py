"""Waking readers in other processes. A notification is only a hint, with polling beneath it."""

from __future__ import annotations

import threading
import time
import uuid
from collections.abc import Callable, Collection
from contextlib import suppress
from typing import TYPE_CHECKING

import psycopg

from shunter.brokers.sql.database import Listener
from shunter.brokers.sql.postgres_pool import Connection
from shunter.brokers.sql.postgres_session import READ_ONLY
from shunter.errors import BrokerError

if TYPE_CHECKING:
    from shunter.brokers.sql.postgres import PostgresDatabase

_GAP = 0.004
_LINGER = 5.0
_MOMENT = 0.02
_POLL_EVERY = 0.25
_POLL_EVERY_WHEN_DEAF = 0.05
_PING_EVERY = 10.0


class Notifier:
    """Notifies from a thread of its own, since transactions that notify commit one at a time."""

    def __init__(self, notify: Callable[[list[str]], None]) -> None:
        self.signature = uuid.uuid4().hex[:8]  # Begins each payload, so that we can tell our own.
        self._notify = notify
        self._news = threading.Condition(threading.Lock())
        self._pending: set[str] = set()
        self._asked_at = 0.0
        self._thread: threading.Thread | None = None

    def after_a_lull(self) -> bool:
        """Whether a send may notify by itself, which reaches a reader sooner than this thread can."""
        before, self._asked_at = self._asked_at, time.monotonic()
        return self._asked_at - before > _GAP

    def announce(self, channels: Collection[str]) -> None:
        if self._pending.issuperset(channels):
            return
        with self._news:
            self._pending.update(channels)
            self._news.notify()
            if self._thread is None or not self._thread.is_alive():
                self._thread = threading.Thread(target=self._run, name="shunter-notifier", daemon=True)
                self._thread.start()

    def close(self) -> None:
        with self._news:
            thread, self._thread = self._thread, None
            self._news.notify_all()
        if thread is not None:
            thread.join(1)

    def _run(self) -> None:
        while channels := self._await_news():
            with suppress(BrokerError):
                self._notify([self.signature + channel for channel in channels])
            time.sleep(_GAP)

    def _await_news(self) -> set[str]:
        me = threading.current_thread()
        with self._news:
            self._news.wait_for(lambda: self._pending or self._thread is not me, _LINGER)
            channels, self._pending = self._pending, set()
            if not channels and self._thread is me:
                self._thread = None
        return channels


class Notifications(Listener):
    def __init__(self, database: PostgresDatabase, own_signature: str) -> None:
        self._database = database
        self._own = own_signature
        self._connection: Connection | None = None
        self._next_poll = self._next_ping = 0.0
        self._polled_at: float | None = None

    def wait(self, *, lively: bool) -> Collection[str] | None:
        if self._polled_at is not None:
            # With very many channels a poll takes its time, and then it comes less often.
            now = time.monotonic()
            usual = _POLL_EVERY if self._connection else _POLL_EVERY_WHEN_DEAF
            self._next_poll = now + max(usual, min(1, (now - self._polled_at) * 100))
            self._polled_at = None
        try:
            news = self._hear()
        except psycopg.Error as error:
            raise self._database.failure(error) from error
        if (now := time.monotonic()) >= self._next_poll:
            self._database.on_wake(news)
            self._polled_at = now
            return None
        return news

    def _hear(self) -> set[str]:
        database = self._database
        if database.identity is None or database.behind_pooler:
            time.sleep(_POLL_EVERY_WHEN_DEAF)
            database.exists()
            return set()
        if (now := time.monotonic()) >= self._next_ping:
            self._connection = self._connection or database.connect_in_time(now + _PING_EVERY)
            self._connection.deadline = now + _PING_EVERY
            # A primary that has been made read-only still lets us listen, but nobody notifies there.
            [(read_only,)], _ = self._connection.run(f"SELECT {READ_ONLY}", ())
            self._connection.note_read_only(read_only)
            self._connection.require_writable()
            self._connection.execute(f'LISTEN "{database.identity}"')
            self._next_ping, self._next_poll = now + _PING_EVERY, now
        assert self._connection is not None
        payloads = self._connection.notifications(_MOMENT)
        return {payload[len(self._own) :] for payload in payloads if not payload.startswith(self._own)}

    def clock(self) -> float:
        return time.time()

    def close(self) -> None:
        if self._connection is not None:
            self._connection.close()

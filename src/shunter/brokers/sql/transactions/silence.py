"""Telling a handler's slow statement from a connection that has gone silent.

The statement may take as long as it likes, and its lease is renewed on other connections. So without
this, a proxy that swallows traffic would hold the message for ever.
"""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Generator
from contextlib import suppress
from typing import Any

from shunter.brokers.sql.database import Database, Session
from shunter.brokers.sql.postgres_pool import NoAnswer
from shunter.errors import BrokerError

PATIENCE = 15.0

_AT_WORK = """SELECT 1 FROM pg_stat_activity
    WHERE pid = :pid AND wait_event IS DISTINCT FROM 'ClientRead'"""


class Silence:
    def __init__(self, database: Database, pid: int, unblock: Callable[[Session], None]) -> None:
        self._database = database
        self._unblock = unblock  # Called for a statement that the server has been at for long.
        self._pid = pid

    def watch(self, steps: Generator[Any, Any, Any]) -> Generator[Any, Any, Any]:
        """psycopg's steps of one exchange, which fail once the server is known to be doing nothing for it."""
        idle: list[float] = []  # When the server was found so.
        heard = time.monotonic()
        try:
            waiting_for = next(steps)
            while True:
                if ready := (yield waiting_for):
                    idle, heard = [], time.monotonic()
                elif time.monotonic() > heard + PATIENCE:
                    if idle and time.monotonic() > idle[0] + PATIENCE / 2:  # An answer may be on its way.
                        raise NoAnswer("the connection has gone silent")
                    heard = time.monotonic()
                    threading.Thread(target=self._ask, args=(idle,), daemon=True).start()
                waiting_for = steps.send(ready)
        except StopIteration as finished:
            return finished.value

    def _ask(self, idle: list[float]) -> None:
        with suppress(BrokerError), self._database.read() as session:
            if session.rows(_AT_WORK, pid=self._pid):
                self._unblock(session)
            else:
                idle.append(time.monotonic())

"""Connections to PostgreSQL on which nothing waits for ever."""

from __future__ import annotations

import math
import os
import select
import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Mapping, Sequence
from functools import cached_property
from typing import Any

import psycopg
from psycopg.pq import TransactionStatus

from shunter.brokers.sql.database import Row
from shunter.brokers.sql.postgres_session import BinaryArray, BinaryArrayDumper

_PAUSE_WHEN_REFUSED = 1.0


class NoAnswer(psycopg.OperationalError):
    """The connection is open, but the server is no longer heard on it."""


class Connection(psycopg.Connection[Row]):
    """The server's time limits cannot notice a network that swallows traffic, so this one has its own."""

    deadline = idle_since = math.inf
    refuses_writes = False  # It leads to a standby, or to a primary that has been made read-only.

    def wait(self, gen: Any, *args: Any, **kwargs: Any) -> Any:
        return super().wait(self._in_time(gen), *args, **kwargs)

    def _in_time(self, steps: Generator[Any, Any, Any]) -> Generator[Any, Any, Any]:
        try:
            waiting_for = next(steps)
            while True:
                ready = yield waiting_for
                if not ready and time.monotonic() > self.deadline:
                    raise NoAnswer("the server did not answer in time")
                waiting_for = steps.send(ready)
        except StopIteration as finished:
            return finished.value

    @cached_property
    def _cursor(self) -> psycopg.Cursor[Row]:
        self.adapters.register_dumper(BinaryArray, BinaryArrayDumper)
        return self.cursor(binary=True)

    def run(self, statement: str, parameters: Mapping[str, Any] | Sequence[Any]) -> tuple[list[Row], int]:
        cursor = self._cursor.execute(statement, parameters)
        return cursor.fetchall() if cursor.rownumber is not None else [], cursor.rowcount

    def note_read_only(self, setting: str) -> None:
        self.refuses_writes = setting == "on"

    def require_writable(self) -> None:
        if self.refuses_writes:
            raise psycopg.errors.ReadOnlySqlTransaction("the server is read-only, as during a failover")

    def is_reusable(self) -> bool:
        """An idle connection has nothing to read, unless the server has hung up."""
        return self.pgconn.transaction_status == TransactionStatus.IDLE and not self._is_readable(0)

    def notifications(self, timeout: float) -> list[str]:
        """The payloads that come within the timeout. Those that came during a statement are missed."""
        if not self._is_readable(timeout):
            return []
        self.pgconn.consume_input()
        return [notification.extra.decode() for notification in iter(self.pgconn.notifies, None)]

    def _is_readable(self, timeout: float) -> bool:
        poll = select.poll()
        poll.register(self.pgconn.socket, select.POLLIN)
        return bool(poll.poll(timeout * 1000))


class Pool:
    """Lends connections in the order of asking. When no new one can be had, callers share those that are open.

    It keeps no connection that refuses writes, since by now the same address may lead to the primary.
    """

    def __init__(
        self,
        connect: Callable[[float], Connection],
        *,
        most: float = math.inf,
        most_opening: float = math.inf,
        idle_seconds: float | None = None,
        is_one_too_many: Callable[[Connection], bool] = lambda connection: False,
    ) -> None:
        self._connect = connect
        self._most, self._most_opening = most, most_opening
        self._idle_seconds = idle_seconds
        self._is_one_too_many = is_one_too_many
        self._reset()

    def _reset(self) -> None:
        # psycopg does not close, on collection, a connection that another process opened.
        self._pid = os.getpid()
        self._idle: deque[Connection] = deque()  # The one that was used last is on the right.
        self._lent = self._opening = 0
        self._refused_until = 0.0
        self._guard = threading.Lock()
        self._waiting: deque[threading.Condition] = deque()
        self._emptied = threading.Condition(self._guard)
        self._trimming = False

    def take(self, deadline: float) -> Connection:
        if self._pid != os.getpid():
            self._reset()
        problem: object = "all our connections stayed busy"
        asking_again = False
        while True:
            with self._guard:
                if self._waiting or not (self._idle or self._may_open()):
                    self._await_turn(deadline, problem, first=asking_again)
                if connection := self._idle.pop() if self._idle else None:
                    self._lent += 1
                else:
                    self._opening += 1
            asking_again = True
            if connection is None:
                try:
                    connection = self._open(deadline)
                except psycopg.OperationalError as error:
                    if not (self._lent or self._idle):
                        raise
                    problem = error
            elif not connection.is_reusable():
                connection.close()
                self._vacate(connection := None)
            if connection is not None:
                connection.deadline = deadline
                return connection

    def _may_open(self) -> bool:
        busy = self._lent + self._opening
        if busy >= self._most or self._opening >= self._most_opening:
            return False
        return not busy or time.monotonic() >= self._refused_until

    def _await_turn(self, deadline: float, problem: object, first: bool) -> None:
        turn = threading.Condition(self._guard)
        (self._waiting.appendleft if first else self._waiting.append)(turn)
        try:
            while not (self._waiting[0] is turn and (self._idle or self._may_open())):
                if (left := deadline - time.monotonic()) <= 0:
                    raise psycopg.OperationalError(str(problem))
                turn.wait(min(left, _PAUSE_WHEN_REFUSED))
        finally:
            self._waiting.remove(turn)
            self._call_next()

    def _call_next(self) -> None:
        if self._waiting:
            self._waiting[0].notify()

    def _open(self, deadline: float) -> Connection | None:
        """A new connection, or None if the server needs its place for others."""
        connection, kept = None, False
        try:
            connection = self._connect(deadline)
            kept = self._lent + self._opening == 1 or not self._is_one_too_many(connection)
            return connection if kept else None
        finally:
            if connection is not None and not kept:
                connection.close()
            with self._guard:
                self._opening -= 1
                self._lent += kept
                if not kept:
                    self._refused_until = time.monotonic() + _PAUSE_WHEN_REFUSED
                self._call_next()

    def give(self, connection: Connection) -> None:
        if connection.pgconn.transaction_status == TransactionStatus.IDLE and not connection.refuses_writes:
            self._vacate(connection)
            return
        connection.close()
        self.close()  # Whatever is wrong with this one is probably wrong with the rest.
        self._vacate(None)

    def abandon(self) -> None:
        """Count a connection as gone that cannot be closed yet."""
        self._vacate(None)

    def _vacate(self, connection: Connection | None) -> None:
        with self._guard:
            self._lent -= 1
            self._call_next()
            if connection is None:
                return
            self._idle.append(connection)
            if self._idle_seconds is not None:
                connection.idle_since = time.monotonic()
                if not self._trimming:
                    threading.Thread(
                        target=self._trim, args=(self._idle_seconds,), name="shunter-pool", daemon=True
                    ).start()
                    self._trimming = True

    def _trim(self, idle_seconds: float) -> None:
        with self._guard:
            while self._idle or self._lent:
                left = (
                    self._idle[0].idle_since + idle_seconds - time.monotonic() if self._idle else idle_seconds
                )
                if left > 0:
                    self._emptied.wait(left)
                else:
                    self._idle.popleft().close()
            self._trimming = False

    def close(self) -> None:
        if self._pid == os.getpid():
            with self._guard:
                idle, self._idle = self._idle, deque()
                self._emptied.notify()
            for connection in idle:
                connection.close()

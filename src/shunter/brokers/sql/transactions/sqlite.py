"""Shared transactions on SQLite, where whoever writes holds the whole file."""

from __future__ import annotations

import os
import sqlite3
import time
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager
from typing import TYPE_CHECKING, cast

from shunter.brokers.forks import refuse_inherited
from shunter.brokers.port import SEND_TIMEOUT
from shunter.brokers.sql import channels, entering, schema, sqlite_checkpoints, upkeep
from shunter.brokers.sql.database import Session
from shunter.brokers.sql.sqlite import SqliteDatabase, patiently
from shunter.brokers.sql.sqlite_pool import Pool
from shunter.brokers.sql.sqlite_session import TYPES, SqliteSession
from shunter.brokers.sql.transactions.base import (
    HandlerTransaction,
    Transactions,
    another_database,
    savepoint,
)
from shunter.brokers.sql.transactions.guard import ended_early
from shunter.brokers.sql.transactions.sqlite_connection import HandlerConnection, Supervised
from shunter.config.model import Channel
from shunter.connections import Borrowed
from shunter.errors import UsageError
from shunter.message import Delivery, Parcel

if TYPE_CHECKING:
    from shunter.brokers.sql.broker import SqlBroker

_OUTAGES = ("disk is full", "disk I/O error", "is locked")  # Python 3.10 does not give the code.


class SqliteTransactions(Transactions):
    dialect = "sqlite"
    errors = (sqlite3.Error, OSError)
    database: SqliteDatabase

    def __init__(self, database: SqliteDatabase) -> None:
        self.database = database
        self.pool = Pool(self._connect)

    def _connect(self) -> sqlite3.Connection:
        connection = self.database.connect(Supervised)
        connection.execute("PRAGMA foreign_keys = ON")  # A handler cannot: in a transaction it has no effect.
        return connection

    def begin(self, delivery: Delivery | None) -> HandlerTransaction:
        return _Transaction(self)

    def send_within(
        self, broker: SqlBroker, caller: Borrowed, channel: Channel, parcels: Sequence[Parcel], delay: float
    ) -> None:
        # The caller may hold the write lock, so all is done on its connection, even the setting up.
        path, opened = self.database.path, caller.execute("PRAGMA database_list")[0][2]
        if not (os.path.exists(opened) and os.path.exists(path) and os.path.samefile(opened, path)):
            raise another_database(channel)
        refuse_inherited(path)
        caller.join("the message")
        if not isinstance(caller.driver, HandlerConnection):
            sqlite_checkpoints.take_over(caller, path)
        with _session(self.database, caller.driver) as session, savepoint(caller):
            self._prepare(session, channel)
            entering.send_all(session, channel.name, parcels, delay)

    def _prepare(self, session: Session, channel: Channel) -> None:
        database = self.database
        try:
            # Write first: a transaction that has read cannot wait for the lock, and fails at once.
            session.run("DELETE FROM shunter_meta WHERE 0")
        except sqlite3.OperationalError as error:
            if "no such table" not in str(error):
                raise
            fresh = True
        else:
            fresh = False
        if fresh or not (database.identity or schema.current_identity(session, database.path)):
            if not database.create:
                raise schema.not_set_up(database.path)
            schema.migrate(session, TYPES, fresh=fresh)
        if database.create and not channels.read(session, [channel.name]):
            upkeep.declare(session, [channel], update=False)

    @contextmanager
    def plain(self, create: bool, writing: bool) -> Iterator[object]:
        database = self.database
        if not create and not os.path.exists(database.path):
            raise UsageError(f"There is no database at {database.path}.")
        try:
            database.create_file(database.path)
            with ExitStack() as stack:
                # A service's own file has no lock file, and gets none.
                if writing and database.lock.exists():
                    if not database.lock.acquire(SEND_TIMEOUT):
                        raise database.too_slow()
                    stack.callback(database.lock.release)
                with closing(database.connect()) as connection, connection:
                    connection.isolation_level = "IMMEDIATE"
                    yield connection
        except sqlite3.Error as error:
            raise database.failure(error) from error

    def close(self) -> None:
        self.pool.close()


@contextmanager
def _session(database: SqliteDatabase, connection: sqlite3.Connection) -> Iterator[Session]:
    if isinstance(connection, HandlerConnection):
        connection = connection.live()
    theirs, connection.text_factory = connection.text_factory, str
    try:
        yield SqliteSession(connection, database.clock())
    finally:
        connection.text_factory = theirs


class _Transaction(HandlerTransaction):
    _database: SqliteDatabase

    def __init__(self, owner: SqliteTransactions) -> None:
        super().__init__(owner)
        self._pool = owner.pool
        self._locked = False
        self._real: Supervised | None = None
        self._lent = HandlerConnection(self._guard, self._begun_connection)

    @property
    def connection(self) -> HandlerConnection:
        return self._lent

    def _begun_connection(self) -> Supervised:
        self._begin()
        return cast(Supervised, self._real)

    def _open(self) -> None:
        self._database.check_free()
        deadline = time.monotonic() + SEND_TIMEOUT
        self._locked = self._database.lock.acquire(SEND_TIMEOUT)
        if not self._locked:
            raise self._database.too_slow()
        self._real = real = cast(Supervised, self._pool.take())
        patiently(real, "BEGIN IMMEDIATE", deadline)
        real.guard = self._guard

    def _is_outage(self, error: Exception) -> bool:
        return isinstance(error, OSError) or any(text in str(error) for text in _OUTAGES)

    def _sending(self) -> AbstractContextManager[Session]:
        return _session(self._database, self._lent.live())

    def _finishing(self, delivery: Delivery) -> Session:
        assert self._real
        self._real.take_back()
        if not self._real.in_transaction:
            raise ended_early()
        return SqliteSession(self._real, self._database.clock())

    def _commit(self) -> None:
        assert self._real
        self._real.commit()  # COMMIT as text would be cached, and then pass the authorizer for handlers.

    def _free(self) -> None:
        real, self._real = self._real, None
        locked, self._locked = self._locked, False
        reusable = False
        try:
            if real:
                real.take_back()
                real.rollback()
                reusable = not real.altered
        finally:
            if real:
                self._pool.give(real)
                if not reusable:
                    self._pool.close()
            if locked:
                self._database.lock.release()

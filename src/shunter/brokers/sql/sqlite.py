"""The SQLite broker: one file, shared by the processes of one machine."""

from __future__ import annotations

import os
import re
import sqlite3
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from urllib.parse import quote

from shunter.brokers.forks import refuse_inherited
from shunter.brokers.port import SEND_TIMEOUT
from shunter.brokers.sql import leases, schema
from shunter.brokers.sql.broker import SqlBroker
from shunter.brokers.sql.database import Database, Inlet, Listener, NoTables, Session
from shunter.brokers.sql.rows import envelopes, lane
from shunter.brokers.sql.schema import OPEN, PARKED
from shunter.brokers.sql.sqlite_lock import WriteLock
from shunter.brokers.sql.sqlite_news import Poller
from shunter.brokers.sql.sqlite_pool import Pool
from shunter.brokers.sql.sqlite_session import INLET, TYPES, SqliteSession, forget_statistics, posting
from shunter.errors import BrokerError, ConfigError, TransactionError, Unsupported
from shunter.message import Parcel

# The busy timeout is short, since we do the waiting ourselves, against a deadline.
_WRITER_PRAGMAS = "PRAGMA busy_timeout = 20; PRAGMA journal_size_limit = 67108864;"
_CHECKPOINT_PAGES = 1000  # SQLite's default.
_OPENING_PATIENCE = 5.0
_RENEWAL_PATIENCE = 0.02


class SqliteBroker(SqlBroker):
    title = "SQLite"
    database: SqliteDatabase

    def __init__(self, url: str, *, create: bool = True, clock: Callable[[], float] = time.time) -> None:
        super().__init__(SqliteDatabase(url, create, clock))


def _parse(url: str) -> tuple[str, int]:
    """The file's path, and the permissions to create it with."""
    found = re.fullmatch(r"sqlite:///([^?\0]+)(?:\?permissions=0?([0-7]{3}))?", url)
    if not found or found[1] == ":memory:":
        raise ConfigError(
            f'"{url}" does not name a SQLite file. Write sqlite:///relative.db or sqlite:////absolute.db. '
            'The only option is "?permissions=660", or another octal mode.'
        )
    return os.path.realpath(found[1]), int(found[2] or "600", 8)


def _is_busy(error: Exception) -> bool:
    return "is locked" in str(error)  # Python 3.10 does not give the code.


class SqliteDatabase(Database):
    most_posted = 32

    def __init__(self, url: str, create: bool, clock: Callable[[], float]) -> None:
        self.path, self._permissions = _parse(url)
        self.clock = clock
        self.create = create
        self.lock = WriteLock(f"{self.path}-lock", self.create_file)
        self._readers = Pool(self.connect)
        self._writers = Pool(self._connect_writer, after_fork=self.lock.forget)

    def connect(self, factory: type[sqlite3.Connection] = sqlite3.Connection) -> sqlite3.Connection:
        """A new, durable connection in autocommit. It never creates the file."""
        if sqlite3.sqlite_version_info < (3, 35):
            raise Unsupported(f"Shunter needs SQLite 3.35, and this Python has {sqlite3.sqlite_version}.")
        refuse_inherited(self.path)
        connection = sqlite3.connect(
            f"file:{quote(os.fsencode(self.path))}?mode=rw",
            uri=True,
            isolation_level=None,
            check_same_thread=False,
            cached_statements=512,
            factory=factory,
        )
        try:
            for pragma in (
                "synchronous = FULL",
                "fullfsync = ON",
                "temp_store = MEMORY",
                "secure_delete = FAST",
            ):
                connection.execute(f"PRAGMA {pragma}")
        except BaseException:
            connection.close()
            raise
        return connection

    def create_file(self, path: str) -> None:
        """SQLite gives its -wal and -shm files the database's permissions, and so do we for the lock."""
        permissions = os.stat(self.path).st_mode & 0o777 if os.path.exists(self.path) else self._permissions
        with suppress(FileExistsError):
            os.close(os.open(path, os.O_CREAT | os.O_EXCL, permissions))
            os.chmod(path, permissions)

    def failure(self, error: Exception, *, outcome_unknown: bool = False) -> BrokerError:
        if _is_busy(error):
            return self.too_slow()
        advice = ""
        if "disk is full" in str(error):
            advice, outcome_unknown = " Free some space, and work goes on.", False
        elif not os.path.isdir(os.path.dirname(self.path)):
            advice = " Create its folder first."
        return BrokerError(f"SQLite failed on {self.path}: {error}.{advice}", outcome_unknown=outcome_unknown)

    def too_slow(self) -> BrokerError:
        return BrokerError(
            f"Timed out waiting for the only writer of {self.path}. A handler's Transaction, or another "
            "open transaction, is holding it. Keep those short, or move to PostgreSQL. "
            "To send inside a transaction of your own, pass connection=."
        )

    def check_free(self) -> None:
        if self.lock.held_by_this_thread():
            raise TransactionError(
                "This thread's Transaction holds SQLite's only writer, so this call would wait for itself. "
                "Use tx.send to send, and tx.connection to write."
            )

    def exists(self, timeout: float = SEND_TIMEOUT) -> bool:
        if self.identity is None and os.path.exists(self.path):
            with self._reading() as session:
                found = _has_tables(session)
                self.identity = schema.current_identity(session, self.path) if found else None
            if found and self.identity is None:
                self.set_up()
        return self.identity is not None

    def set_up(self) -> None:
        if not self.create:
            raise schema.not_set_up(self.path)
        with self._writing(SEND_TIMEOUT) as session:
            if session.value("PRAGMA encoding") != "UTF-8":
                raise Unsupported(f"{self.path} is not a UTF-8 database. Give Shunter a file of its own.")
            schema.migrate(session, TYPES, fresh=not _has_tables(session))
            identity = schema.current_identity(session, self.path)
        self.identity = identity

    @contextmanager
    def read(self) -> Iterator[Session]:
        if not self.exists():
            yield NoTables(self.clock())
            return
        with self._reading() as session:
            yield session

    @contextmanager
    def _reading(self) -> Iterator[Session]:
        try:
            connection = self._readers.take()
            try:
                connection.execute("BEGIN")
                yield SqliteSession(connection, self.clock())
            finally:
                connection.rollback()
                self._readers.give(connection)
        except sqlite3.Error as error:
            raise self.failure(error) from error

    @contextmanager
    def write(
        self, timeout: float = SEND_TIMEOUT, *, durable: bool = True, erasing: bool = False
    ) -> Iterator[Session]:
        if not self.exists():
            self.set_up()
        with self._writing(timeout, durable, erasing, "TRUNCATE" if erasing else None) as session:
            forget_statistics(session)
            for renewal in self.lock.renewals():
                leases.extend(session, *renewal)
            yield session
        if session.woken:
            self.wake(session.woken)

    def restart_log(self, timeout: float) -> None:
        """Copy the log into the file, so that the next commit starts it afresh."""
        with self._writing(timeout, checkpoint="RESTART"):
            pass

    @contextmanager
    def _writing(
        self, timeout: float, durable: bool = True, erasing: bool = False, checkpoint: str | None = None
    ) -> Iterator[Session]:
        self.check_free()
        deadline = time.monotonic() + timeout
        connection = self._take_writer(timeout)
        committing, sound = False, True
        try:
            try:
                if not durable:
                    connection.execute("PRAGMA synchronous = NORMAL")
                if erasing:
                    connection.execute("PRAGMA secure_delete = ON")
                if checkpoint:
                    connection.execute("PRAGMA wal_autocheckpoint = 0")
                patiently(connection, "BEGIN IMMEDIATE", deadline)
                session = SqliteSession(connection, self.clock())
                yield session
                if checkpoint:
                    session.new_refs(1)  # The checkpoint must find a page to copy: see `sqlite_checkpoints`.
                committing = True
                connection.commit()
                self.lock.clear_renewals()
                if checkpoint:
                    # After erasing, the log still holds the old pages. This gives up if a reader is in the way.
                    with suppress(sqlite3.OperationalError):
                        connection.execute(f"PRAGMA wal_checkpoint({checkpoint})").fetchall()
            finally:
                connection.rollback()
                if not durable:
                    connection.execute("PRAGMA synchronous = FULL")
                if erasing:
                    connection.execute("PRAGMA secure_delete = FAST")
                if checkpoint:
                    connection.execute(f"PRAGMA wal_autocheckpoint = {_CHECKPOINT_PAGES}")
        except (sqlite3.Error, OSError) as error:
            sound = _is_busy(error)
            raise self.failure(error, outcome_unknown=committing) from error
        finally:
            # After a fault its pragmas may not have been put back.
            self._give_writer(connection, keep=sound)

    def _take_writer(self, timeout: float) -> sqlite3.Connection:
        try:
            if not self.lock.acquire(timeout):
                raise self.too_slow()
            try:
                return self._writers.take()
            except BaseException:
                self.lock.release()
                raise
        except (sqlite3.Error, OSError) as error:
            raise self.failure(error) from error

    def _give_writer(self, connection: sqlite3.Connection, keep: bool = True) -> None:
        self._writers.give(connection)
        if not keep:
            self._writers.close()
        self.lock.release()

    def _connect_writer(self) -> sqlite3.Connection:
        self.create_file(self.path)
        connection = self.connect()
        try:
            patiently(connection, "PRAGMA journal_mode = WAL", time.monotonic() + _OPENING_PATIENCE)
            connection.executescript(f"{_WRITER_PRAGMAS} {INLET}")
        except BaseException:
            connection.close()
            raise
        return connection

    def post(self, inlet: Inlet, parcels: Sequence[Parcel], delay: float, timeout: float) -> bool:
        channel = inlet.channel
        visible_at = self.clock() + delay
        state = PARKED if delay or channel.fifo else OPEN
        expires_at = None if channel.ttl is None else visible_at + channel.ttl
        values = [channel.name, inlet.settings, state, visible_at, expires_at, int(channel.fifo)]
        for at, envelope in enumerate(envelopes(parcels)):
            parcel = parcels[at]
            values += parcel.id, envelope, lane(parcel) if parcel.group else "", parcel.body
        deadline = time.monotonic() + timeout
        connection = self._take_writer(timeout)
        try:
            before = connection.total_changes
            patiently(connection, posting(len(parcels)), deadline, values)
            posted = connection.total_changes != before
        except sqlite3.Error as error:
            raise self.failure(error, outcome_unknown=True) from error
        finally:
            self._give_writer(connection)
        self.on_wake((channel.name,))
        return posted

    def extend(self, refs_by_token: Mapping[int, list[int]], lease: float) -> None:
        try:
            with self.write(_RENEWAL_PATIENCE, durable=False) as session:
                for token, refs in refs_by_token.items():
                    leases.extend(session, token, refs, session.now + lease)
        except (BrokerError, TransactionError):
            until = self.clock() + lease
            try:
                self.lock.leave_renewals([(token, refs, until) for token, refs in refs_by_token.items()])
            except OSError as error:
                raise self.failure(error) from error

    def listen(self) -> Listener:
        return Poller(self)

    def close(self) -> None:
        self._readers.close()
        self._writers.close()
        self.lock.close()


def _has_tables(session: Session) -> bool:
    return bool(session.rows("SELECT 1 FROM sqlite_master WHERE name = 'shunter_meta'"))


def patiently(
    connection: sqlite3.Connection, statement: str, deadline: float, values: Sequence[object] = ()
) -> None:
    """Run a statement that needs the writer, which a connection that is not ours may be holding."""
    while True:
        try:
            connection.execute(statement, values).fetchall()
            return
        except sqlite3.OperationalError as error:
            if not _is_busy(error) or time.monotonic() >= deadline:
                raise
            time.sleep(0.001)

"""The PostgreSQL broker. It keeps no state in a session, so it also works behind a transaction pooler."""

from __future__ import annotations

import logging
import re
import time
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import lru_cache
from typing import Any, NamedTuple, TypeVar

import psycopg
from psycopg.conninfo import conninfo_to_dict
from psycopg.pq import TransactionStatus

from shunter.brokers.port import SEND_TIMEOUT
from shunter.brokers.sql import leases, schema
from shunter.brokers.sql import postgres_publications as publications
from shunter.brokers.sql.broker import SqlBroker
from shunter.brokers.sql.database import Database, Inlet, Listener, NoTables, Row, Session
from shunter.brokers.sql.postgres_news import Notifications, Notifier
from shunter.brokers.sql.postgres_pool import Connection, Pool
from shunter.brokers.sql.postgres_session import (
    CLOCK,
    DURABLE,
    READ_ONLY,
    TYPES,
    Execute,
    PostgresSession,
    binary_array,
    posting,
)
from shunter.brokers.sql.rows import envelopes, lane
from shunter.errors import BrokerError, ConfigError
from shunter.message import Parcel

_log = logging.getLogger("shunter.sql")
_C = TypeVar("_C", bound=psycopg.Connection[Any])

_DEFAULTS = {"application_name": "shunter", "keepalives_idle": 15, "tcp_user_timeout": 30_000}
# A plan made while a table is empty must still be good once it is full, so leave only the indexes.
_WAYS = ("seqscan", "bitmapscan", "sort", "hashjoin", "mergejoin", "material")
_PLANNING = {
    **{f"enable_{way}": "off" for way in _WAYS},
    "jit": "off",
    "plan_cache_mode": "force_generic_plan",
}
PLANS = "".join(f"SET LOCAL {name} = {value};" for name, value in _PLANNING.items())
_MAX_CONNECTIONS = 8
_NOTIFY_TIMEOUT = 5.0
_IDENTITY_RETRY_SECONDS = 60.0
_VACUUM = """autovacuum_vacuum_scale_factor = 0.01, autovacuum_vacuum_threshold = 2000,
             autovacuum_vacuum_cost_delay = 0, vacuum_index_cleanup = on, vacuum_truncate = off"""


class OpenTransaction(NamedTuple):
    seconds: float
    pid: int


class PostgresBroker(SqlBroker):
    title = "PostgreSQL"
    database: PostgresDatabase

    def __init__(self, url: str, *, create: bool = True) -> None:
        super().__init__(PostgresDatabase(url, create))

    def oldest_transaction(self) -> OpenTransaction | None:
        """The oldest that keeps vacuum from clearing away settled messages, of those this role may see."""
        with self.database.read() as session:
            found = session.rows(
                """SELECT date_part('epoch', clock_timestamp() - xact_start), pid FROM pg_stat_activity
                   WHERE datname = current_database() AND pid <> pg_backend_pid() AND xact_start IS NOT NULL
                       AND backend_type = 'client backend'
                       AND (backend_xmin IS NOT NULL OR backend_xid IS NOT NULL)
                   ORDER BY xact_start LIMIT 1"""
            )
        return OpenTransaction(*found[0]) if found else None


def _parse(url: str) -> tuple[dict[str, Any], str]:
    """libpq's parameters, and the name of our schema."""
    address, _, query = url.partition("?")
    options = [option for option in query.split("&") if option and not option.startswith("schema=")]
    name = found[1] if (found := re.search(r"(?:^|&)schema=([^&]*)", query)) else "shunter"
    if not re.fullmatch(r"[a-z_][a-z0-9_]{0,62}", name):
        raise ConfigError('The URL\'s "schema" must be up to 63 lower-case letters, digits and underscores.')
    try:
        parameters = conninfo_to_dict(f"{address}?{'&'.join(options)}" if options else address)
    except (psycopg.Error, UnicodeError):
        parameters = {}
    # libpq's errors quote the URL, and a password with a bare "@" or "/" would show up as the host.
    if not parameters or address.count("@") > 1 or "@" in address.partition("//")[2].partition("/")[2]:
        raise ConfigError(
            "The PostgreSQL URL cannot be read. Write postgresql://USER:PASSWORD@HOST:PORT/DATABASE, with "
            'only libpq\'s options and "schema", and percent-encode any of @ / ? % in the password.'
        )
    if _hosts(parameters) > 1:
        # Not with one host: a pooler can go on announcing a standby after its promotion.
        parameters.setdefault("target_session_attrs", "read-write")
    return {**_DEFAULTS, **parameters, "client_encoding": "utf8"}, name


def _hosts(parameters: Mapping[str, Any]) -> int:
    return str(parameters.get("host") or parameters.get("hostaddr")).count(",") + 1


@lru_cache(maxsize=64)
def _beginning(limit: int, also: str) -> bytes:
    settings = {**_PLANNING, "statement_timeout": limit, "idle_in_transaction_session_timeout": limit}
    calls = " || ".join(f"set_config('{name}', '{value}', true)" for name, value in settings.items())
    return f"BEGIN ISOLATION LEVEL READ COMMITTED; SELECT {CLOCK}, {READ_ONLY}, {calls}, {also}".encode()


class PostgresDatabase(Database):
    most_posted = 10_000
    behind_pooler = False

    def __init__(self, url: str, create: bool) -> None:
        self._parameters, self.schema = _parse(url)
        self._place = f'The schema "{self.schema}" of {self._parameters.get("dbname", "the database")}'
        self.create = create
        self._pool = Pool(self.connect_in_time, most=_MAX_CONNECTIONS)
        self._lacks_identity = True  # Whether a table may have no replica identity.
        self._see_to_identity_at = 0.0
        self._notifier = Notifier(self._notify)

    def connect(self, connection_class: type[_C], timeout: float = 10) -> _C:
        """A new connection in autocommit, with the user's own settings."""
        deadline = time.monotonic() + timeout
        for_each_host = max(2, int(min(10, timeout)) // _hosts(self._parameters))
        parameters = {"connect_timeout": for_each_host, **self._parameters}
        connection = connection_class.connect(autocommit=True, **parameters)
        try:
            if isinstance(connection, Connection):
                connection.deadline = deadline
            # A pooler makes up the process id that it reports. Prepared statements would go astray there.
            if connection.execute("SELECT pg_backend_pid()").fetchone() != (connection.info.backend_pid,):
                self.behind_pooler = True
                connection.prepare_threshold = None
        except BaseException:
            connection.close()
            raise
        return connection

    def connect_in_time(self, deadline: float) -> Connection:
        return self.connect(Connection, deadline - time.monotonic())

    def session(self, execute: Execute, now: float, *, may_lock: bool = True) -> Session:
        """Our statements in a transaction that has begun."""
        return PostgresSession(execute, self.schema, now, may_lock, self._lacks_identity)

    def failure(self, error: Exception, *, outcome_unknown: bool = False) -> BrokerError:
        problem = " ".join(str(error).partition("\nDETAIL")[0].split())  # The detail can quote a message.
        doubt = " The commit may or may not have taken effect." if outcome_unknown else ""
        return BrokerError(
            f"PostgreSQL failed: {problem.rstrip('.')}.{doubt}", outcome_unknown=outcome_unknown
        )

    def too_slow(self) -> BrokerError:
        return BrokerError("PostgreSQL did not answer in time. Nothing was sent.")

    def exists(self, timeout: float = SEND_TIMEOUT) -> bool:
        if self.identity is None:
            with self._transaction(timeout) as session:
                found = self._has_tables(session)
                self.identity = schema.current_identity(session, self._place) if found else None
            if found and self.identity is None:
                self.set_up()
        if self._lacks_identity and self.identity and time.monotonic() >= self._see_to_identity_at:
            self._see_to_replica_identity(timeout)
        return self.identity is not None

    def _see_to_replica_identity(self, timeout: float) -> None:
        """Tables that an earlier release made have none. Work goes on whether or not they can get one now."""
        self._see_to_identity_at = time.monotonic() + _IDENTITY_RETRY_SECONDS
        with suppress(BrokerError):
            with self._transaction(timeout) as session:
                if self.create:
                    # Others queue behind a wait for a table's lock, so we give up soon.
                    session.run("SET LOCAL lock_timeout = 300")
                    publications.give_identity(session, self.schema)
                lacking = publications.lacks_identity(session, self.schema)
                if lacking and publications.is_published(session, self.schema):
                    _log.warning(
                        '%s is in a publication, and channels with a "max_length" will slow down there. '
                        'Run "shunter apply" once as the owner of its tables, with "create" on.',
                        self._place,
                    )
            self._lacks_identity = lacking

    def _has_tables(self, session: Session) -> bool:
        statement = "SELECT 1 FROM pg_tables WHERE schemaname = :schema AND tablename = :table"
        return bool(session.rows(statement, schema=self.schema, table="shunter_meta"))

    def set_up(self) -> None:
        if not self.create:
            raise schema.not_set_up(self._place)
        with self._transaction(SEND_TIMEOUT, DURABLE, writing=True) as session:
            session.lock(["/schema"])
            fresh = not self._has_tables(session)
            # Even IF NOT EXISTS needs the right to create schemas, which the owner of one may lack.
            if not session.rows("SELECT 1 FROM pg_namespace WHERE nspname = :schema", schema=self.schema):
                session.run(f'CREATE SCHEMA "{self.schema}"')
            schema.migrate(session, TYPES, fresh=fresh)
            if fresh:
                session.run("CREATE SEQUENCE shunter_refs")
                for table in ("messages", "shares", "deliveries", "lengths", "records"):
                    session.run(f"ALTER TABLE shunter_{table} SET ({_VACUUM})")
                publications.give_identity(session, self.schema)
            identity = schema.current_identity(session, self._place)
        self.identity = identity

    @contextmanager
    def read(self) -> Iterator[Session]:
        if not self.exists():
            yield NoTables(time.time())
            return
        with self._transaction(SEND_TIMEOUT) as session:
            yield session

    @contextmanager
    def write(
        self, timeout: float = SEND_TIMEOUT, *, durable: bool = True, erasing: bool = False
    ) -> Iterator[Session]:
        if not self.exists(timeout):
            self.set_up()
        # Workers outlive a crash of the server, so here even a claim must last.
        with self._transaction(timeout, DURABLE, writing=True) as session:
            yield session
        if session.woken:
            self.wake(session.woken)

    @contextmanager
    def _transaction(self, timeout: float, setting: str = "1", writing: bool = False) -> Iterator[Session]:
        # The server gives up too, so that a frozen or unreachable worker does not keep its locks.
        limit = max(1, round(timeout * 1000))
        committing = False
        try:
            connection = self._pool.take(time.monotonic() + timeout)
            try:
                cursor = connection.execute(_beginning(limit, setting), prepare=False)
                cursor.nextset()
                [(now, read_only, *_)] = cursor.fetchall()
                connection.note_read_only(read_only)
                if writing:
                    connection.require_writable()
                yield self.session(connection.run, now)
                committing = writing
                connection.commit()
            finally:
                if connection.pgconn.transaction_status in (
                    TransactionStatus.INTRANS,
                    TransactionStatus.INERROR,
                ):
                    with suppress(psycopg.Error):
                        connection.rollback()
                self._pool.give(connection)
        except psycopg.Error as error:
            raise self.failure(error, outcome_unknown=committing) from error

    def post(self, inlet: Inlet, parcels: Sequence[Parcel], delay: float, timeout: float) -> bool:
        values: list[Any]
        arrays: tuple[bool, ...]
        if len(parcels) == 1:
            [parcel] = parcels
            values, arrays = [parcel.id, *envelopes(parcels), lane(parcel), parcel.body], (False,) * 4
        else:
            # What a whole batch has in common goes once.
            shared = envelopes(parcels), [lane(parcel) if parcel.group else "" for parcel in parcels]
            columns: list[Any] = [[each.id for each in parcels], *shared, [each.body for each in parcels]]
            arrays = (True, *(column.count(column[0]) < len(column) for column in shared), True)
            values = [binary_array(it) if array else it[0] for it, array in zip(columns, arrays, strict=True)]
        names = (inlet.channel.name,)
        notifying = self._notifier.after_a_lull()
        if delay:
            values.append(delay)
        if notifying:
            values += self.identity, self._notifier.signature + names[0]
        statement = posting(self.schema, inlet, arrays, bool(delay), notifying)
        found, count = self._run_alone(statement, values, timeout)
        self.on_wake(names)
        if not (notifying and count and found[0][0]):
            self._notifier.announce(names)
        return count > 0

    def _run_alone(self, statement: str, values: Sequence[object], timeout: float) -> tuple[list[Row], int]:
        """One statement that commits by itself, in one round trip."""
        sent = False
        try:
            connection = self._pool.take(time.monotonic() + timeout)
            try:
                sent = True
                return connection.run(statement, values)
            except psycopg.errors.ReadOnlySqlTransaction:
                connection.refuses_writes = True
                raise
            finally:
                self._pool.give(connection)
        except psycopg.Error as error:
            refused = error.diag.severity_nonlocalized == "ERROR"
            raise self.failure(error, outcome_unknown=sent and not refused) from error

    def extend(self, refs_by_token: Mapping[int, list[int]], lease: float) -> None:
        # A renewal that hangs must give way to one on a new connection while the lease still lasts.
        with self.write(min(SEND_TIMEOUT, max(2, lease / 3))) as session:
            for token, refs in refs_by_token.items():
                leases.extend(session, token, refs, session.now + lease)

    def wake(self, channels: Collection[str]) -> None:
        super().wake(channels)
        self._notifier.announce(channels)

    def _notify(self, payloads: list[str]) -> None:
        statement = "SELECT pg_notify(%s, payload) FROM unnest(%s::text[]) AS payload"
        self._run_alone(statement, [self.identity, payloads], _NOTIFY_TIMEOUT)

    def listen(self) -> Listener:
        return Notifications(self, self._notifier.signature)

    def close(self) -> None:
        self._notifier.close()
        self._pool.close()

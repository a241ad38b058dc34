"""Shared transactions on PostgreSQL, where each running handler has a connection of its own."""

from __future__ import annotations

import os
import socket
import time
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import partial
from typing import TYPE_CHECKING, Any

import psycopg
from psycopg.pq import TransactionStatus

from shunter.brokers import admission
from shunter.brokers.port import SEND_TIMEOUT
from shunter.brokers.sql import channels, entering, leases
from shunter.brokers.sql.database import Session
from shunter.brokers.sql.postgres import PLANS, PostgresDatabase
from shunter.brokers.sql.postgres_pool import Connection, NoAnswer, Pool
from shunter.brokers.sql.postgres_session import CLOCK, DURABLE, READ_ONLY
from shunter.brokers.sql.transactions.base import (
    HandlerTransaction,
    Transactions,
    another_database,
    savepoint,
)
from shunter.brokers.sql.transactions.guard import ended_early
from shunter.brokers.sql.transactions.postgres_connection import HandlerConnection, Steps, Watch
from shunter.brokers.sql.transactions.silence import Silence
from shunter.config.model import Channel
from shunter.connections import Borrowed
from shunter.errors import TransactionError
from shunter.message import Delivery, Parcel

if TYPE_CHECKING:
    from shunter.brokers.sql.broker import SqlBroker

IDLE_SECONDS = 5.0
_OPENED_AT_ONCE = 4
# The last fifth of each limit is left for leases, settles, senders and people.
_IS_CROWDED = """
    SELECT bool_or(used > 0.8 * allowed) FROM (
        SELECT (SELECT sum(numbackends) FROM pg_stat_database),
            current_setting('max_connections')::int - current_setting('superuser_reserved_connections')::int
        UNION ALL SELECT (SELECT count(*) FROM pg_stat_activity WHERE datid = d.oid), datconnlimit
            FROM pg_database d WHERE datname = current_database()
        UNION ALL SELECT (SELECT count(*) FROM pg_stat_activity WHERE usesysid = r.oid), rolconnlimit
            FROM pg_roles r WHERE rolname = session_user
    ) AS limits (used, allowed) WHERE allowed > 0"""
# The server ends a session that has been in a transaction, or idle in one, for longer than it allows.
_HANDLER_TOO_SLOW = ("25P03", "25P04")
# A commit has to run a cursor WITH HOLD to its end, and this one fails. So the server itself rolls back
# any commit but ours, which closes it first. That it can be closed proves the transaction is the same.
_BEGIN = """BEGIN ISOLATION LEVEL READ COMMITTED;
    DECLARE shunter_seal CURSOR WITH HOLD FOR SELECT current_setting('a handler cannot commit')"""
# A frozen or cut-off attempt's transaction cannot commit once the lease is ours, but keeps its locks.
_EVICT = """
    SELECT pg_terminate_backend(pid) FROM pg_stat_activity
    WHERE application_name = :name AND pid <> :pid
        AND datname = current_database() AND usename = current_user
        AND EXISTS (SELECT FROM shunter_deliveries WHERE ref = :ref AND token = :token)"""
# From here on we may hold a channel's lock, which the server must take from a worker that freezes.
_FINISH = f"""CLOSE shunter_seal; {PLANS} SET LOCAL jit = off;
    SET LOCAL idle_in_transaction_session_timeout = {SEND_TIMEOUT * 1000:.0f}; SELECT {DURABLE}"""
# Most acknowledgements have no group, length or other holder to see to, and need no round trip of their own.
_ACKNOWLEDGE_IF_SIMPLE = """
    WITH gone AS (
        DELETE FROM "{schema}".shunter_deliveries d WHERE ref = {ref:d} AND token = {token:d}
            AND (SELECT settings::jsonb @> '{{"fifo": false, "max_length": null}}'
                 FROM "{schema}".shunter_channels WHERE name = d.channel)
            AND (SELECT 1 FROM "{schema}".shunter_shares WHERE message = d.message) IS NULL
        RETURNING message
    ) DELETE FROM "{schema}".shunter_messages WHERE message = (SELECT message FROM gone)"""
# A restored copy has the same name and contents, but not the same moment of starting.
_PLACE = "current_database(), CAST(date_part('epoch', pg_postmaster_start_time()) * 1e6 AS bigint)"


class PostgresTransactions(Transactions):
    dialect = "postgresql"
    errors = (psycopg.Error,)
    database: PostgresDatabase

    def __init__(self, database: PostgresDatabase) -> None:
        self.database = database
        self.pool = Pool(
            database.connect_in_time,
            most_opening=_OPENED_AT_ONCE,
            idle_seconds=IDLE_SECONDS,
            is_one_too_many=self._crowds_the_server,
        )
        self._place: Sequence[object] = ()

    def begin(self, delivery: Delivery | None) -> HandlerTransaction:
        return PostgresTransaction(self, delivery)

    def _crowds_the_server(self, connection: Connection) -> bool:
        # A pooler has limits of its own, and a connection to it takes none of the server's.
        return not self.database.behind_pooler and connection.execute(_IS_CROWDED).fetchone() == (True,)

    def send_within(
        self, broker: SqlBroker, caller: Borrowed, channel: Channel, parcels: Sequence[Parcel], delay: float
    ) -> None:
        caller.join("the message")
        if not self.database.exists():
            broker.declare([channel], update=False)
        [(now, *place)] = caller.execute(f"SELECT {CLOCK}, {_PLACE}")
        if tuple(place) != self._place and tuple(place) != self._find_place():
            raise another_database(channel)
        session = self.database.session(caller.run, now, may_lock=False)
        with savepoint(caller):
            stored = channels.read(session, [channel.name]).get(channel.name) or _declared(broker, channel)
            entering.check_delay(stored, delay)
            if refused := entering.refusals(session, stored, parcels):
                raise refused[min(refused)]
            entering.enter(session, stored, parcels, delay=delay)

    def _find_place(self) -> Sequence[object]:
        with self.database.read() as session:
            [self._place] = session.rows(f"SELECT {_PLACE}")
        return self._place

    @contextmanager
    def plain(self, create: bool, writing: bool) -> Iterator[object]:
        try:
            with self.database.connect(psycopg.Connection) as connection, connection.transaction():
                yield connection
        except psycopg.Error as error:
            raise self.database.failure(error) from error

    def close(self) -> None:
        self.pool.close()


def _declared(broker: SqlBroker, channel: Channel) -> Channel:
    """Made and read on our own connection: it must outlast a rollback, and an older snapshot lacks it."""
    broker.declare([channel], update=False)
    if (stored := broker.describe(channel.name)) is None:
        raise admission.unknown_channel(channel.name)
    return stored


class PostgresTransaction(HandlerTransaction):
    _database: PostgresDatabase

    def __init__(self, owner: PostgresTransactions, delivery: Delivery | None) -> None:
        super().__init__(owner)
        self._pool, self._delivery = owner.pool, delivery
        self._name = f"shunter {delivery.ref if delivery else '-'} {owner.database.schema}"[:63]
        self._real: Connection | None = None
        self._lent: Any = None

    @property
    def connection(self) -> Any:
        self._begin()
        return self._lent

    def _lend(self, real: Connection, watch: Watch) -> Any:
        return HandlerConnection(real.pgconn, self._guard, watch)

    def _watch(self, silence: Silence, steps: Steps) -> Steps:
        try:
            return (yield from silence.watch(steps))
        except psycopg.Error as error:
            if self._is_outage(error) and not self._guard.over:
                self._guard.postpone(self._database.failure(error))
            if error.sqlstate in _HANDLER_TOO_SLOW:
                # If the handler catches it, the next error would look like an outage.
                self._guard.fault = error
            raise

    def _is_outage(self, error: Exception) -> bool:
        if getattr(error, "sqlstate", None) in _HANDLER_TOO_SLOW:
            return False
        return isinstance(error, (NoAnswer, psycopg.errors.DiskFull)) or bool(
            self._real and self._real.closed
        )

    def _open(self) -> None:
        self._real = real = self._pool.take(time.monotonic() + SEND_TIMEOUT)
        real.deadline = time.monotonic() + SEND_TIMEOUT
        delivery = self._delivery
        if delivery and (delivery.lost or delivery.attempt > 1):
            self._evict(0, self._database.session(real.run, time.time()))
        # Only the server knows its process id, since a pooler makes one up.
        about = f"{READ_ONLY}, pg_backend_pid(), set_config('application_name', '{self._name}', true)"
        answers = real.execute(f"{_BEGIN}; SELECT {about}", prepare=False)
        while answers.nextset():
            pass
        [(read_only, pid, _)] = answers.fetchall()
        real.note_read_only(read_only)
        real.require_writable()
        # An outage leaves no mark on a message, so a statement that waits for long tries this too.
        evict = partial(self._evict, pid)
        self._lent = self._lend(real, partial(self._watch, Silence(self._database, pid, evict)))

    def _evict(self, own_pid: int, session: Session) -> None:
        if delivery := self._delivery:
            [token] = leases.refs_by_token([delivery])
            session.run(_EVICT, name=self._name, pid=own_pid, ref=delivery.ref, token=token)

    def _ours(self) -> Connection:
        """The connection, for statements of our own."""
        real = self._real
        assert real
        if real.pgconn.pipeline_status or real.pgconn.transaction_status == TransactionStatus.ACTIVE:
            raise TransactionError("A pipeline, COPY or stream is open. End it before you send or return.")
        if real.pgconn.transaction_status in (TransactionStatus.IDLE, TransactionStatus.INERROR):
            raise ended_early()
        real.deadline = time.monotonic() + SEND_TIMEOUT
        return real

    def _check_idle(self) -> None:
        if self._lent.lock.locked():
            raise TransactionError("The handler returned while a task or thread was using its connection.")

    def _sending(self) -> AbstractContextManager[Session]:
        run = self._ours().run
        [(now,)], _ = run(f"SELECT {CLOCK}", {})
        return nullcontext(self._database.session(run, now, may_lock=False))

    def _finishing(self, delivery: Delivery) -> Session | None:
        self._check_idle()
        real, schema = self._ours(), self._database.schema
        [token] = leases.refs_by_token([delivery])
        acknowledge = _ACKNOWLEDGE_IF_SIMPLE.format(schema=schema, ref=delivery.ref, token=token)
        answers = real.execute(f"{_FINISH}; {acknowledge}", prepare=False)
        while answers.nextset():
            pass
        # An acknowledgement reads no clock.
        return None if answers.rowcount else self._database.session(real.run, time.time())

    def _commit(self) -> None:
        assert self._real
        self._real.commit()

    def _free(self) -> None:
        real, self._real = self._real, None
        if real is None:
            return
        if self._lent and self._lent.lock.locked():
            self._pool.abandon()
            # After a rollback its statement would autocommit, and closing would free memory that it uses.
            with socket.socket(fileno=os.dup(real.fileno())) as line, suppress(OSError):
                line.shutdown(socket.SHUT_RDWR)
            return
        try:
            if real.pgconn.pipeline_status or real.pgconn.transaction_status == TransactionStatus.ACTIVE:
                real.close()
            elif real.pgconn.transaction_status != TransactionStatus.IDLE:
                real.deadline = time.monotonic() + SEND_TIMEOUT
                real.rollback()
        finally:
            self._pool.give(real)

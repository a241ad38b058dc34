"""Transactions that hold a user's own statements beside ours: a handler's, or a sender's."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

from shunter.brokers.sql.sqlite import SqliteDatabase
from shunter.brokers.sql.transactions.base import HandlerTransaction, Transactions, another_database
from shunter.brokers.sql.transactions.sqlite import SqliteTransactions
from shunter.config.model import Channel
from shunter.connections import borrow
from shunter.message import Delivery, Parcel

if TYPE_CHECKING:
    from shunter.brokers.sql.broker import SqlBroker

_by_broker: WeakKeyDictionary[SqlBroker, Transactions] = WeakKeyDictionary()


def of(broker: SqlBroker) -> Transactions:
    if (known := _by_broker.get(broker)) is None:
        known = _by_broker.setdefault(broker, _for_database(broker.database))
        broker.on_close.append(known.close)
    return known


def _for_database(database: Any) -> Transactions:
    if isinstance(database, SqliteDatabase):
        return SqliteTransactions(database)
    from shunter.brokers.sql.transactions.postgres import PostgresTransactions

    return PostgresTransactions(database)


def begin(broker: SqlBroker, delivery: Delivery | None = None) -> HandlerTransaction:
    """Told its delivery, a transaction can end the one that an earlier holder of the lease left open."""
    return of(broker).begin(delivery)


def send_within(
    broker: SqlBroker, connection: object, channel: Channel, parcels: Sequence[Parcel], delay: float
) -> None:
    """Send all of them in the caller's transaction, or raise having sent none and spoilt nothing."""
    transactions = of(broker)
    try:
        caller = borrow(connection)
        if caller.dialect != transactions.dialect:
            raise another_database(channel)
        broker.check(channel)
        transactions.send_within(broker, caller, channel, parcels, delay)
    except transactions.errors as error:
        raise broker.database.failure(error) from error


def plain_transaction(broker: SqlBroker, *, create: bool, writing: bool) -> AbstractContextManager[object]:
    """The driver's connection, which commits on a clean exit. None of our tables is created."""
    return of(broker).plain(create, writing)

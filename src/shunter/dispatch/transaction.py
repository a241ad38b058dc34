"""A handler's writes, its sends and its acknowledgement, which commit together or not at all."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any, cast

from shunter.errors import BrokerError, Unsupported
from shunter.parcels import Duration, delay_for, for_one_commit, new_parcels, parcel_stream

if TYPE_CHECKING:
    from shunter.brokers.port import Broker
    from shunter.brokers.registry import Brokers
    from shunter.brokers.sql.broker import SqlBroker
    from shunter.brokers.sql.transactions.base import HandlerTransaction
    from shunter.config.model import Channel
    from shunter.message import Delivery, Parcel


class Transaction:
    """Annotate a handler's parameter with this class to get one. It begins at first use."""

    __slots__ = ("_broker", "_brokers", "_work")

    def __init__(self, brokers: Brokers, source: Channel, work: HandlerTransaction) -> None:
        self._brokers = brokers
        self._broker = brokers.of(source)
        self._work = work

    @property
    def connection(self) -> Any:
        """A connection of sqlite3 or psycopg, async in an `async def` handler. It cannot commit."""
        return self._work.connection

    def send(
        self,
        channel: str,
        body: object,
        *,
        type: str | None = None,
        headers: Mapping[str, str] | None = None,
        group: str | None = None,
        delay: Duration | None = None,
        ttl: Duration | None = None,
        id: str | None = None,
    ) -> str:
        """Send with the commit, and return the id. It is never awaited."""
        now = self._brokers.clock()
        parcels = new_parcels(
            [body], now, type=type, headers=headers, group=group, ttl=ttl, id=id, delay=delay
        )
        return self._send(channel, parcels, delay)[0]

    def send_many(
        self,
        channel: str,
        bodies: Iterable[object],
        *,
        type: str | None = None,
        headers: Mapping[str, str] | None = None,
        group: str | None = None,
        delay: Duration | None = None,
        ttl: Duration | None = None,
    ) -> list[str]:
        """Send all of them with the commit, or raise having sent none."""
        clock = self._brokers.clock
        stream = parcel_stream(bodies, clock, type=type, headers=headers, group=group, ttl=ttl, delay=delay)
        return self._send(channel, for_one_commit(stream, clock), delay)

    def _send(self, name: str, parcels: list[Parcel], delay: Duration | None) -> list[str]:
        try:
            channel = self._brokers.admitting(self._brokers.sendable(name), parcels)
        except BrokerError as outage:
            self._work.postpone(outage)
        if self._brokers.of(channel) is not self._broker:
            raise Unsupported(
                f'"{name}" is on another broker, which this transaction cannot commit to. Use an outbox: '
                "send to a channel on the handler's own database, and let a router forward it."
            )
        self._work.send(channel, parcels, delay_for(channel, delay))
        return [parcel.id for parcel in parcels]


def call_within(brokers: Brokers, delivery: Delivery, call: Callable[[Transaction], object]) -> bool:
    """Run a handler, then commit its work with the acknowledgement. False if the lease was lost."""
    from shunter.brokers.sql.transactions import begin

    source = brokers.declared(delivery.channel)
    work = begin(cast("SqlBroker", brokers.of(source)), delivery)
    try:
        call(Transaction(brokers, source, work))
        return work.commit(delivery)
    except Exception:
        work.raise_outage()
        raise
    finally:
        work.rollback()


async def await_within(
    brokers: Brokers, delivery: Delivery, call: Callable[[Transaction], Awaitable[object]]
) -> bool:
    """`call_within` for an `async def` handler, on a broker that has passed `check_async`."""
    from shunter.brokers.sql.transactions.awaited import AwaitedTransaction

    source = brokers.declared(delivery.channel)
    work = AwaitedTransaction(cast("SqlBroker", brokers.of(source)), delivery)
    return await work.run(lambda: call(Transaction(brokers, source, work)), delivery)


def check_async(broker: Broker) -> None:
    """Raise `Unsupported` if this SQL broker cannot give an `async def` handler a `Transaction`."""
    if broker.title == "SQLite":
        raise Unsupported(
            'On SQLite a handler with a Transaction cannot be "async def": it would hold the only write '
            'lock across each await, while its driver blocked the event loop. Make it a plain "def".'
        )

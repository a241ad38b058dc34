"""The transaction of an `async def` handler. Our own statements run on threads, off the event loop."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, cast

from psycopg.pq import TransactionStatus

from shunter.brokers import admission
from shunter.brokers.sql import transactions
from shunter.brokers.sql.postgres_pool import Connection
from shunter.brokers.sql.transactions.postgres import PostgresTransaction, PostgresTransactions
from shunter.brokers.sql.transactions.postgres_connection import AsyncHandlerConnection, Watch
from shunter.config.model import Channel
from shunter.connections import in_thread
from shunter.errors import TransactionError
from shunter.message import Delivery, Parcel

if TYPE_CHECKING:
    from shunter.brokers.sql.broker import SqlBroker


class AwaitedTransaction(PostgresTransaction):
    """`send` only takes note, so that it needs no `await` that could be forgotten.

    What is noted is written before the handler's next statement, and so falls into the right savepoint.
    """

    def __init__(self, broker: SqlBroker, delivery: Delivery) -> None:
        super().__init__(cast(PostgresTransactions, transactions.of(broker)), delivery)
        self._noted: list[Callable[[], None]] = []

    async def run(self, handler: Callable[[], Awaitable[object]], delivery: Delivery) -> bool:
        try:
            await in_thread(self._begin)
            await handler()
            self._guard.check()
            self._check_idle()
            async with self._lent.lock:
                await self._catch_up()
                self._guard.over = True
            return await in_thread(partial(self._acknowledge, delivery))
        except BaseException as error:
            self._guard.over = True
            await in_thread(self.rollback)
            if isinstance(error, Exception):
                self.raise_outage()
            raise

    @property
    def connection(self) -> Any:
        self._guard.check()
        return self._lent

    def _lend(self, real: Connection, watch: Watch) -> Any:
        return AsyncHandlerConnection(real.pgconn, self._guard, watch, self._catch_up)

    def send(self, channel: Channel, parcels: Sequence[Parcel], delay: float) -> None:
        if self.connection.pgconn.pipeline_status:
            raise TransactionError("A pipeline is open. End it before you send.")
        if refused := admission.misfits(channel, parcels):
            raise refused[min(refused)]
        self._noted.append(partial(super().send, channel, parcels, delay))

    async def _catch_up(self) -> None:
        try:
            while self._noted and self._lent.pgconn.transaction_status != TransactionStatus.ACTIVE:
                sends, self._noted = self._noted, []
                await in_thread(partial(_each, sends))
        except BaseException as error:
            self.raise_outage()
            # The handler was told that they were sent, and may catch this.
            self._guard.fault = TransactionError(f"What the handler sent could not be written: {error!r}")
            raise


def _each(calls: list[Callable[[], None]]) -> None:
    for call in calls:
        call()

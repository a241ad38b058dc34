"""What transactions on SQLite and on PostgreSQL have in common."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import TYPE_CHECKING, ClassVar, NoReturn

from shunter.brokers.port import BrokerTransaction
from shunter.brokers.sql import entering, settling
from shunter.brokers.sql.database import Database, Session
from shunter.brokers.sql.transactions.guard import Guard
from shunter.config.model import Channel
from shunter.connections import Borrowed
from shunter.errors import BrokerError, Retry, TransactionError, Unsupported
from shunter.message import Delivery, Parcel

if TYPE_CHECKING:
    from shunter.brokers.sql.broker import SqlBroker


class Transactions(ABC):
    """One database's way of sharing transactions with users, and the connections that it keeps."""

    dialect: ClassVar[str]
    errors: ClassVar[tuple[type[Exception], ...]]
    database: Database

    @abstractmethod
    def begin(self, delivery: Delivery | None) -> HandlerTransaction: ...

    @abstractmethod
    def send_within(
        self, broker: SqlBroker, caller: Borrowed, channel: Channel, parcels: Sequence[Parcel], delay: float
    ) -> None: ...

    @abstractmethod
    def plain(self, create: bool, writing: bool) -> AbstractContextManager[object]: ...

    @abstractmethod
    def close(self) -> None: ...


class HandlerTransaction(BrokerTransaction):
    """Its acknowledgement is its last statement, so the handler's work commits only under the lease."""

    def __init__(self, owner: Transactions) -> None:
        self._database, self._errors = owner.database, owner.errors
        self._guard = Guard()
        self._begun = False
        self._woken: set[str] = set()

    @abstractmethod
    def _open(self) -> None:
        """Take a connection and begin. After a failure, `_free` is still called."""

    @abstractmethod
    def _sending(self) -> AbstractContextManager[Session]:
        """For our statements in between the handler's."""

    @abstractmethod
    def _finishing(self, delivery: Delivery) -> Session | None:
        """Take the connection back from the handler, and make sure that its work is still there.

        Returns the session in which to acknowledge, or None if that has been done on the way.
        """

    @abstractmethod
    def _commit(self) -> None: ...

    @abstractmethod
    def _free(self) -> None:
        """Roll back whatever is open, and give up whatever is held."""

    @abstractmethod
    def _is_outage(self, error: Exception) -> bool:
        """Whether this error of the driver's is the database's fault, and not the handler's."""

    def postpone(self, outage: BrokerError) -> NoReturn:
        self._guard.postpone(outage)

    def raise_outage(self) -> None:
        """Raise `Retry` if an outage has undone the transaction, whatever the handler made of that."""
        if isinstance(self._guard.fault, Retry):
            raise self._guard.fault

    def _fail(self, error: Exception, *, outcome_unknown: bool = False) -> NoReturn:
        """End the attempt, as one of our own statements has failed."""
        if self._is_outage(error):
            self._guard.postpone(self._database.failure(error, outcome_unknown=outcome_unknown))
        # A BrokerError would pass for an outage, though a deferred constraint fails on every attempt.
        self._guard.fault = TransactionError(f"The transaction was undone. {self._database.failure(error)}")
        raise self._guard.fault from error

    def _begin(self) -> None:
        with self._guard.turn:
            self._guard.check()
            if self._begun:
                return
            try:
                self._open()
            except (BrokerError, *self._errors) as error:  # type: ignore[misc]
                self._guard.postpone(
                    error if isinstance(error, BrokerError) else self._database.failure(error)
                )
            self._begun = True

    def send(self, channel: Channel, parcels: Sequence[Parcel], delay: float) -> None:
        with self._guard.turn:
            self._begin()
            try:
                with self._sending() as session:
                    entering.send_all(session, channel.name, parcels, delay)
            except self._errors as error:
                self._fail(error)  # Some may have been written.
            self._woken |= session.woken

    def commit(self, delivery: Delivery) -> bool:
        self._begin()
        self._guard.over = True
        return self._acknowledge(delivery)

    def _acknowledge(self, delivery: Delivery) -> bool:
        with self._guard.turn:
            committing = False
            try:
                if session := self._finishing(delivery):
                    if not settling.acknowledge(session, delivery):
                        return False
                    self._woken |= session.woken
                committing = True
                self._commit()
            except self._errors as error:
                # If it did commit, the worker that gives the message back finds it gone.
                self._fail(error, outcome_unknown=committing)
            finally:
                self.rollback()
        if self._woken:
            self._database.wake(self._woken)
        return True

    def rollback(self) -> None:
        self._guard.over = True
        with self._guard.turn, suppress(*self._errors):
            self._free()


@contextmanager
def savepoint(caller: Borrowed) -> Iterator[None]:
    caller.execute("SAVEPOINT shunter_send")
    try:
        yield
    except BaseException:
        with suppress(Exception):  # The transaction is gone, and the first error says why.
            caller.execute("ROLLBACK TO shunter_send")
            caller.execute("RELEASE shunter_send")
        raise
    caller.execute("RELEASE shunter_send")


def another_database(channel: Channel) -> Unsupported:
    return Unsupported(
        f'This connection is to another database than the one that holds "{channel.name}", so the two cannot '
        'commit together. Name your database under "broker" in the rules file. Or use an outbox: '
        "send to a channel in the connection's database, and let a router forward it."
    )

"""Recognise a caller's database connection, and run our own statements in its transaction.

No driver or framework is imported here: one that the caller has not loaded cannot be theirs.
"""

from __future__ import annotations

import sqlite3
import sys
import threading
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Mapping, Sequence
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any, ClassVar, Literal, TypeAlias, TypeVar

from shunter.errors import TransactionError, UsageError

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop

T = TypeVar("T")
Parameters: TypeAlias = Sequence[Any] | Mapping[str, Any]
Rows: TypeAlias = list[tuple[Any, ...]]

_RELEASE = "RELEASE SAVEPOINT "


class Borrowed(ABC):
    """A caller's connection. We never commit it."""

    dialect: ClassVar[Literal["sqlite", "postgresql"]]
    driver: Any

    @abstractmethod
    def run(self, statement: str, parameters: Parameters) -> tuple[Rows, int]:
        """One statement's rows and row count. The style of parameters and the errors are the driver's."""

    def execute(self, statement: str, parameters: Parameters = ()) -> Rows:
        return self.run(statement, parameters)[0]

    @abstractmethod
    def _open_transaction(self) -> bool:
        """See to it that the next statement waits for the caller's commit, or return False."""

    def join(self, what: str) -> None:
        """Make sure that `what` will commit with the caller's work, and not before."""
        if not self._open_transaction():
            raise no_transaction(what)


def no_transaction(what: str) -> TransactionError:
    return TransactionError(
        f"This connection is in autocommit with no transaction open, so {what} would commit apart "
        "from your work. Open one first: BEGIN, connection.transaction() or transaction.atomic()."
    )


class _Sqlite(Borrowed):
    dialect = "sqlite"

    def __init__(self, driver: sqlite3.Connection) -> None:
        self.driver = driver

    def run(self, statement: str, parameters: Parameters) -> tuple[Rows, int]:
        cursor = self.driver.cursor()
        cursor.row_factory = None
        return cursor.execute(statement, parameters).fetchall(), cursor.rowcount

    def _open_transaction(self) -> bool:
        if self.driver.in_transaction:
            return True
        if not _begins_late(self.driver):
            return False
        self.execute("BEGIN IMMEDIATE")  # The driver would begin only before some kinds of statement.
        return True


def _begins_late(driver: object) -> bool:
    """Whether this is sqlite3 outside autocommit, where the driver puts off BEGIN until the first write."""
    return (
        isinstance(driver, sqlite3.Connection)
        and driver.isolation_level is not None
        and getattr(driver, "autocommit", None) is not True
    )


def _keep_open_past_release(driver: Any, savepoint: str) -> None:
    """A savepoint that came before BEGIN is the whole transaction to SQLite, and its release would commit.

    RELEASE takes the latest savepoint of its name, so we give it another. The first then ends with
    the framework's own commit or rollback.
    """
    if _begins_late(driver) and driver.in_transaction:
        driver.execute(f"SAVEPOINT {savepoint}")


def _before_sqlalchemy_release(connection: Any, name: str, context: object) -> None:
    _keep_open_past_release(connection.connection.driver_connection, name)


def _around_django_statement(execute: Any, sql: Any, parameters: Any, many: bool, context: Any) -> Any:
    if sql.startswith(_RELEASE):
        _keep_open_past_release(context["connection"].connection, sql.removeprefix(_RELEASE))
    return execute(sql, parameters, many, context)


class _Postgres(Borrowed):
    dialect = "postgresql"

    def __init__(self, driver: Any) -> None:
        self.driver = driver

    def run(self, statement: str, parameters: Parameters) -> tuple[Rows, int]:
        psycopg = sys.modules["psycopg"]
        cursor = psycopg.Cursor(self.driver, row_factory=psycopg.rows.tuple_row)
        cursor.execute(statement, parameters)
        return cursor.fetchall() if cursor.rownumber is not None else [], cursor.rowcount

    def _open_transaction(self) -> bool:
        if self.driver.pgconn.pipeline_status:
            raise TransactionError(
                "This connection has a pipeline open, which holds back answers. End it first."
            )
        return not self.driver.autocommit or self.driver.info.transaction_status.name != "IDLE"


class Lent(_Postgres):
    """An async connection for use on another thread, which hands each statement to the event loop."""

    def __init__(self, connection: object, loop: AbstractEventLoop) -> None:
        self._connection, self._loop = connection, loop
        self._running: Future[Any] | None = None
        self._recalled = False

    def attach(self) -> None:
        self.driver = self._on_loop(lambda: _async_driver(self._connection))

    def run(self, statement: str, parameters: Parameters) -> tuple[Rows, int]:
        async def run() -> tuple[Rows, int]:
            psycopg = sys.modules["psycopg"]
            cursor = psycopg.AsyncCursor(self.driver, row_factory=psycopg.rows.tuple_row)
            await cursor.execute(statement, parameters)
            return await cursor.fetchall() if cursor.rownumber is not None else [], cursor.rowcount

        return self._on_loop(run)

    def recall(self) -> None:
        """Stop the thread's statements, which must not run on into the caller's next transaction."""
        self._recalled = True
        if self._running:
            self._running.cancel()

    def _on_loop(self, step: Callable[[], Awaitable[T]]) -> T:
        import asyncio

        async def unless_recalled() -> T:
            if self._recalled:
                raise TransactionError("The call that lent this connection was cancelled.")
            return await step()

        self._running = running = asyncio.run_coroutine_threadsafe(unless_recalled(), self._loop)
        return running.result()


def borrow(connection: Any) -> Borrowed:
    """The driver's connection inside whatever the caller has."""
    if isinstance(connection, sqlite3.Connection):
        return _Sqlite(connection)
    if _is(connection, "psycopg", "Connection"):
        return _Postgres(connection)
    if isinstance(connection, Lent):
        connection.attach()
        return connection
    if _is(connection, "sqlalchemy.orm", "Session", "scoped_session"):
        return borrow(connection.connection())
    if _is(connection, "sqlalchemy.engine", "Connection"):
        if not connection.in_transaction():
            connection.begin()  # Or SQLAlchemy would take its commit() for needless.
        if connection.in_nested_transaction() and connection.dialect.name == "sqlite":
            sys.modules["sqlalchemy.event"].listen(
                connection, "release_savepoint", _before_sqlalchemy_release
            )
        return borrow(connection.connection.driver_connection)
    if is_django(connection):
        connection.validate_thread_sharing()
        connection.validate_no_broken_transaction()
        connection.ensure_connection()
        wrappers = connection.execute_wrappers
        if _begins_late(connection.connection) and _around_django_statement not in wrappers:
            wrappers.insert(0, _around_django_statement)  # Django pops its own off the end.
        return borrow(connection.connection)
    if _is_async(connection):
        raise UsageError(
            "This connection is async. Use the awaitable twin: "
            "shunter.idempotency.aio.once and forget, or app.aio.send."
        )
    raise _unknown(connection)


async def call_with(connection: object, work: Callable[[Any], T]) -> T:
    """Await `work(connection)`, which is written for a blocking connection."""
    import asyncio

    if not _is_async(connection):
        return work(connection)
    lent = Lent(connection, asyncio.get_running_loop())
    try:
        return await in_thread(lambda: work(lent))
    finally:
        lent.recall()


def in_thread(work: Callable[[], T]) -> Awaitable[T]:
    """Start `work` on a new thread. A pool could fill up with calls that wait for this one."""
    import asyncio

    result: Future[T] = Future()
    result.set_running_or_notify_cancel()

    def run() -> None:
        try:
            result.set_result(work())
        except BaseException as error:
            result.set_exception(error)

    threading.Thread(target=run, name="shunter-awaited", daemon=True).start()
    return asyncio.wrap_future(result)


async def _async_driver(connection: Any) -> object:
    if _is(connection, "sqlalchemy.ext.asyncio", "AsyncSession", "async_scoped_session"):
        connection = await connection.connection()
    if _is(connection, "sqlalchemy.ext.asyncio", "AsyncConnection"):
        if not connection.in_transaction():
            await connection.begin()
        connection = (await connection.get_raw_connection()).driver_connection
    if not _is(connection, "psycopg", "AsyncConnection"):
        raise _unknown(connection)
    return connection


def is_django(connection: object) -> bool:
    return _is(connection, "django.db.backends.base.base", "BaseDatabaseWrapper") or _is(
        connection, "django.utils.connection", "ConnectionProxy"
    )


def _is_async(connection: object) -> bool:
    return _is(connection, "psycopg", "AsyncConnection") or _is(
        connection, "sqlalchemy.ext.asyncio", "AsyncConnection", "AsyncSession", "async_scoped_session"
    )


def _is(thing: object, module: str, *classes: str) -> bool:
    loaded = sys.modules.get(module)
    return any(isinstance(thing, getattr(loaded, name, ())) for name in classes)


def _unknown(thing: object) -> UsageError:
    return UsageError(
        f"Cannot join a transaction on a {type(thing).__module__}.{type(thing).__qualname__}. Pass a "
        "connection of sqlite3 or psycopg 3, or a SQLAlchemy connection or session or a Django "
        "connection that uses one of those drivers. In a handler, pass tx.connection."
    )

"""What a handler gets on PostgreSQL: a psycopg connection that lasts for one transaction.

It is a new object around a pooled libpq session, so no row factory or adapter passes from one
handler to the next. All of psycopg's traffic goes through `wait`, which is where it is cut off.
"""

from __future__ import annotations

import re
from collections.abc import Awaitable, Callable, Generator, Iterator
from functools import lru_cache
from typing import Any, NoReturn, TypeAlias

import psycopg
from psycopg.pq import TransactionStatus
from psycopg.pq.abc import PGconn

from shunter.brokers.sql.transactions.guard import Guard, ended_early

Steps: TypeAlias = Generator[Any, Any, Any]  # psycopg's steps of one exchange with the server.
Watch: TypeAlias = Callable[[Steps], Steps]

_TOKEN = re.compile(
    rb"""--[^\n\r]* | /\* | ; | [eE]'(?:[^'\\]|\\.|'')*' | '[^']*' | "[^"]*"
    | (\$(?:[^\W\d]\w*)?\$).*?\1 | [\w\x80-\xff][\w$\x80-\xff]*""",
    re.VERBOSE | re.DOTALL,
)
_COMMENT_EDGE = re.compile(rb"/\*|\*/")
_CONTROL = re.compile(
    rb"(ABORT|BEGIN|COMMIT|END|START|PREPARE TRANSACTION|ROLLBACK(?! (WORK |TRANSACTION )?TO )) "
)


def _words(sql: bytes) -> Iterator[bytes]:
    """The words, quoted texts and semicolons of some SQL, without its comments, which may nest."""
    position = depth = 0
    while found := (_COMMENT_EDGE if depth else _TOKEN).search(sql, position):
        position, token = found.end(), found[0]
        if token == b"/*":
            depth += 1
        elif token == b"*/":
            depth -= 1
        elif not token.startswith(b"--"):
            yield token


def transaction_control(sql: bytes) -> str | None:
    """The first of the statements that would begin or end a transaction, by name."""
    opening: list[bytes] = []
    for word in _words(sql + b"\n;"):
        if word == b";":
            if control := _CONTROL.match(b" ".join(opening).upper() + b" "):
                return control[1].decode()
            opening = []
        elif len(opening) < 3:
            opening.append(word)
    return None


_remembered_control = lru_cache(512)(transaction_control)


class _Checked:
    """A cursor that reads each statement first: what follows a ROLLBACK in one string would autocommit."""

    connection: Any

    def _convert_query(self, *args: Any, **keys: Any) -> Any:
        converted = super()._convert_query(*args, **keys)  # type: ignore[misc]
        sql = converted.query
        if control := (_remembered_control if len(sql) < 4096 else transaction_control)(sql):
            self.connection.guard.refuse(control)
        return converted


class _Cursor(_Checked, psycopg.Cursor[Any]): ...


class _AsyncCursor(_Checked, psycopg.AsyncCursor[Any]): ...


def _refusal(what: str) -> Any:
    def refuse(self: _Guarded, *_: object) -> NoReturn:
        self.guard.refuse(what)

    return refuse


class _Guarded:
    guard: Guard
    pgconn: PGconn

    commit = _refusal("commit()")
    rollback = _refusal("rollback()")
    close = _refusal("close()")
    __enter__ = __aenter__ = _refusal('"with connection:"')

    def __del__(self, *_: Any) -> None:
        """The session is the pool's to close."""

    def _check(self) -> None:
        self.guard.check()
        if self.pgconn.transaction_status == TransactionStatus.IDLE:
            self.guard.fail(ended_early())


class HandlerConnection(_Guarded, psycopg.Connection[Any]):
    def __init__(self, pgconn: PGconn, guard: Guard, watch: Watch) -> None:
        super().__init__(pgconn)
        self.guard, self.cursor_factory, self._watch = guard, _Cursor, watch
        self.prepare_threshold = None  # Its names for statements would clash with the last handler's.

    def wait(self, gen: Any, *args: Any, **keys: Any) -> Any:
        self._check()
        return super().wait(self._watch(gen), *args, **keys)


class AsyncHandlerConnection(_Guarded, psycopg.AsyncConnection[Any]):
    def __init__(
        self, pgconn: PGconn, guard: Guard, watch: Watch, catch_up: Callable[[], Awaitable[None]]
    ) -> None:
        super().__init__(pgconn)
        self.guard, self.cursor_factory, self._catch_up = guard, _AsyncCursor, catch_up
        self._watch, self.prepare_threshold = watch, None

    async def wait(self, gen: Any, *args: Any, **keys: Any) -> Any:
        self._check()
        await self._catch_up()
        self._check()
        return await super().wait(self._watch(gen), *args, **keys)

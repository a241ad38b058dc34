"""A savepoint that comes before any write is still a part of the caller's transaction."""

import asyncio
from contextlib import ExitStack, contextmanager, suppress
from types import SimpleNamespace

import pytest
import sqlalchemy
from django.db import transaction
from sqlalchemy.orm import Session

from shunter import forget, once
from shunter.idempotency import aio
from tests.transactions.conftest import django_connection

PAY = "INSERT INTO payouts VALUES (1)"


@pytest.fixture(params=["sqlalchemy-connection", "sqlalchemy-session", "django", "django-without-autocommit"])
def caller(request, database):
    """`outer()` and `nested()` are a transaction and a savepoint, in that library's usual way."""
    with ExitStack() as stack:
        if request.param.startswith("django"):
            connection = stack.enter_context(django_connection(database))

            def atomic():
                return transaction.atomic("service")

            @contextmanager
            def by_hand():
                connection.set_autocommit(False)
                try:
                    yield
                    connection.commit()
                finally:
                    connection.rollback()
                    connection.set_autocommit(True)

            yield SimpleNamespace(
                connection=connection,
                outer=atomic if request.param == "django" else by_hand,
                nested=atomic,
                pay=lambda: connection.cursor().execute(PAY),
            )
            return
        engine = sqlalchemy.create_engine(database.url.replace("postgresql:", "postgresql+psycopg:"))
        stack.callback(engine.dispose)
        connection = stack.enter_context(Session(engine) if "session" in request.param else engine.connect())
        yield SimpleNamespace(
            connection=connection,
            outer=connection.begin,
            nested=connection.begin_nested,
            pay=lambda: connection.execute(sqlalchemy.text(PAY)),
        )


def left(app, database):
    return len(database.run("SELECT * FROM payouts")), app.status()["letters"].ready


@pytest.mark.parametrize("depth", [1, 2])
def test_an_outer_rollback_undoes_what_a_released_savepoint_sent_and_marked(app, database, caller, depth):
    app.apply()

    def work():
        with ExitStack() as savepoints:
            for _ in range(depth):
                savepoints.enter_context(caller.nested())
            caller.pay()
            assert once(caller.connection, "payout", 1)
            app.send("letters", "paid", connection=caller.connection)
        assert left(app, database) == (0, 0)

    for _ in range(2):
        with suppress(ZeroDivisionError), caller.outer():
            work()
            raise ZeroDivisionError
    with caller.outer():
        work()
    assert left(app, database) == (1, 1)


def test_an_outer_rollback_keeps_a_key_that_a_savepoint_forgot(caller):
    with caller.outer():
        once(caller.connection, "payout", 1)
    with suppress(ZeroDivisionError), caller.outer():
        with caller.nested():
            assert forget(caller.connection, "payout", 1)
        raise ZeroDivisionError
    with caller.outer():
        assert not once(caller.connection, "payout", 1)


def test_a_savepoint_that_fails_undoes_all_of_its_own_and_no_more(app, database, caller):
    app.apply()
    with caller.outer():
        with caller.nested():
            app.send("letters", "kept", connection=caller.connection)
        with suppress(ZeroDivisionError), caller.nested():
            caller.pay()
            app.send("letters", "undone", connection=caller.connection)
            raise ZeroDivisionError
    assert left(app, database) == (0, 1)


@pytest.mark.parametrize("caller", ["sqlalchemy-session"], indirect=True)
def test_the_awaited_forms_are_undone_too(app, database, caller):
    async def work():
        with caller.nested():
            assert await aio.once(caller.connection, "payout", 1)
            await app.aio.send("letters", "paid", connection=caller.connection)
        caller.connection.rollback()

    app.apply()
    for _ in range(2):
        asyncio.run(work())
    assert left(app, database) == (0, 0)


@pytest.mark.parametrize("sql_url", ["sqlite"], indirect=True)
def test_a_bare_savepoint_commits_its_rows_marks_and_messages_together_or_none(app, database):
    app.apply()
    connection = database.connect()
    for ending, expected in [("ROLLBACK", (0, 0)), ("RELEASE work", (1, 1))]:
        connection.execute("SAVEPOINT work")
        assert once(connection, "payout", 1)
        app.send("letters", "paid", connection=connection)
        connection.execute(PAY)
        connection.execute(ending)
        assert left(app, database) == expected

"""The PostgreSQL connections of `Transaction` handlers."""

import threading
from contextlib import suppress

import psycopg
import pytest

from shunter import Message, Transaction
from shunter.brokers.sql.transactions import postgres
from tests.support.databases import Database
from tests.support.postgres import PostgresServer
from tests.support.proxy import Proxy
from tests.support.waiting import eventually

PAY = "INSERT INTO payouts VALUES (1)"
only_postgres = pytest.mark.parametrize("sql_url", ["postgres"], indirect=True)


@pytest.fixture
def small_server():
    with PostgresServer(private=True, max_connections=30) as server:
        server.administer("CREATE TABLE payouts (claim INTEGER)")
        yield server


@only_postgres
def test_idle_connections_are_closed_while_the_worker_goes_on(make_app, database, monkeypatch):
    monkeypatch.setattr(postgres, "IDLE_SECONDS", 0.2)
    app, together, pids = make_app(database.url, claims={}), threading.Barrier(6), []

    @app.handler("claims", concurrency=6)
    def handler(message: Message, tx: Transaction):
        pids.append(tx.connection.info.backend_pid)
        together.wait(60)

    with app.start():
        for handled in (6, 12):
            app.send_many("claims", range(6))
            eventually(lambda: len(set(pids)) == handled)  # noqa: B023
            eventually(lambda: not set(pids) & set(database.run("SELECT pid FROM pg_stat_activity")))


@pytest.mark.slow
@pytest.mark.parametrize("limited", ["server", "role", "database"])
def test_fifty_handlers_share_connections_and_leave_some_for_others(small_server, make_app, limited):
    small_server.administer("CREATE ROLE service LOGIN IN ROLE pg_write_all_data")
    small_server.administer("GRANT CREATE ON DATABASE postgres TO service")
    if limited != "server":
        named = "ROLE service" if limited == "role" else "DATABASE postgres"
        small_server.administer(f"ALTER {named} CONNECTION LIMIT 20")
    url, names = small_server.url.replace("postgres@", "service@"), [f"claims{n}" for n in range(50)]
    app, pids, go_on = make_app(url, **{name: {"max_attempts": 1} for name in names}), [], threading.Event()
    arrived = []

    def handler(message: Message, tx: Transaction):
        arrived.append(message.id)
        tx.connection.execute(PAY)
        pids.append(tx.connection.info.backend_pid)
        assert go_on.wait(90)

    for name in names:
        app.handler(name)(handler)
        app.send(name, "")
    with app.start():
        eventually(lambda: len(arrived) >= 50 and len(pids) > 1)

        def connects():
            with suppress(psycopg.OperationalError), psycopg.connect(url):
                return True

        try:
            eventually(connects, timeout=20)
        finally:
            go_on.set()
        eventually(lambda: len(small_server.administer("TABLE payouts")) == 50)
    assert len(arrived) == 50
    assert len(set(pids)) < 27


@pytest.mark.slow
def test_messages_wait_while_others_hold_every_connection(small_server, make_app, caplog):
    app, full, attempts = make_app(small_server.url, claims={"max_attempts": 1}), threading.Event(), []

    @app.handler("claims")
    def handler(message: Message, tx: Transaction):
        attempts.append(message.attempt)
        assert full.wait(90)
        tx.connection.execute(PAY)

    app.send("claims", "")
    with app.start():
        eventually(lambda: attempts)
        with Database(small_server.url) as others:
            with suppress(psycopg.OperationalError):
                while True:
                    others.connect()
            full.set()
            eventually(lambda: len(attempts) > 1)

        eventually(lambda: small_server.administer("TABLE payouts"))
    assert set(attempts) == {1}
    assert "too many clients" in caplog.text


@only_postgres
def test_a_handler_that_idles_past_the_servers_limit_spends_its_attempt(app, database):
    @app.handler("claims")
    def handler(message: Message, tx: Transaction):
        pid = tx.connection.info.backend_pid
        tx.connection.execute("SET LOCAL idle_in_transaction_session_timeout = 10")
        eventually(lambda: pid not in database.run("SELECT pid FROM pg_stat_activity"))
        if message.json():
            with suppress(psycopg.Error if message.json() == 2 else ()):
                tx.connection.execute(PAY)

    app.send_many("claims", [0, 1, 2])
    app.run(until_idle=True)
    assert app.status()["claims"].dead == 3


@only_postgres
def test_a_connection_that_the_server_ends_during_a_statement_costs_no_attempt(app, database):
    attempts = []

    @app.handler("claims")
    def handler(message: Message, tx: Transaction):
        attempts.append(message.attempt)
        with tx.connection.transaction():
            tx.connection.execute(PAY)
            if len(attempts) == 1:
                tx.connection.execute("SELECT pg_sleep(600)")

    app.send("claims", "")
    end = """SELECT pg_terminate_backend(pid) FROM pg_stat_activity
        WHERE datname = current_database() AND wait_event = 'PgSleep'"""
    with app.start():
        eventually(lambda: database.run(end))
        eventually(lambda: database.run("TABLE payouts"))
    assert attempts == [1, 1]


def test_a_constraint_that_fails_at_the_commit_is_no_outage(make_app, database):
    database.run("CREATE TABLE claims (id INTEGER PRIMARY KEY)")
    database.run("CREATE TABLE notes (claim INTEGER REFERENCES claims DEFERRABLE INITIALLY DEFERRED)")
    app = make_app(database.url, claims={"backoff": "1ms"})

    @app.handler("claims")
    def handler(message: Message, tx: Transaction):
        tx.connection.execute("INSERT INTO notes VALUES (1)")

    app.send("claims", "")
    app.run(until_idle=True)
    [letter] = app.dead_letters("claims")
    assert letter.cause.startswith("TransactionError")
    assert "foreign key" in letter.detail.lower()


@only_postgres
@pytest.mark.parametrize("first", ["statement", "send"])
def test_an_outage_costs_no_attempt_whatever_the_handler_makes_of_it(make_app, database, first):
    make_app(database.url, claims={"max_attempts": 1}, letters={}).send("claims", "")
    attempts = []
    with Proxy(database.url) as proxy, make_app(proxy.url, claims={"max_attempts": 1}) as app:

        @app.handler("claims")
        def handler(message: Message, tx: Transaction):
            attempts.append(message.attempt)
            if len(attempts) == 1:
                proxy.refuse()
            try:
                if first == "send":
                    tx.send("letters", "")
                tx.connection.execute(PAY)
            except Exception as error:
                raise ValueError("the handler's own word for it") from error
            finally:
                proxy.restore()

        with app.start():
            eventually(lambda: database.run("TABLE payouts"))
    assert attempts == [1, 1]


@only_postgres
def test_a_full_disk_costs_no_attempt(make_app, database):
    app, attempts = make_app(database.url, claims={"max_attempts": 1}), []

    @app.handler("claims")
    def handler(message: Message, tx: Transaction):
        attempts.append(message.attempt)
        tx.connection.execute(PAY if attempts[1:] else "DO $$ BEGIN RAISE disk_full; END $$")

    app.send("claims", "")
    with app.start():
        eventually(lambda: database.run("TABLE payouts"))
    assert attempts == [1, 1]

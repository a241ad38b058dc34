"""A PostgreSQL database that publishes all its tables, as Debezium has it do."""

import uuid

import pytest

from shunter import App, Message, Reject, Transaction, forget, once
from shunter.idempotency import create_table
from tests.support.databases import Database

PUBLISH = "CREATE PUBLICATION everything FOR ALL TABLES"
WITHOUT_IDENTITY = """
    SELECT relname FROM pg_class c WHERE relkind = 'r' AND relname LIKE 'shunter%' AND relreplident = 'd'
        AND NOT EXISTS (SELECT FROM pg_index WHERE indrelid = c.oid AND indisprimary) ORDER BY 1"""
CHANNELS = {"inbox": {"fifo": True}, "claims": {"max_length": 2, "fifo": True}}


@pytest.fixture
def database(postgres_url):
    with Database(postgres_url) as database:
        yield database


@pytest.fixture
def earlier(database):
    """The tables as release 0.1 made them, with a publication added since."""
    with App(broker=database.url, channels=CHANNELS) as app:
        app.apply()
    create_table(database.connect(autocommit=True))
    for table in ("meta", "lengths"):
        database.run(f"ALTER TABLE shunter.shunter_{table} REPLICA IDENTITY DEFAULT")
    database.run(PUBLISH)
    return database


def do_everything(url, **options):
    with App(broker=url, channels=CHANNELS, **options) as app:
        app.router("all", source="inbox", rules=[{"to": "claims"}], history="1h")
        handled = []

        @app.handler("claims")
        def handle(message: Message, tx: Transaction):
            if not message.redrives:
                raise Reject("not yet")
            assert once(tx.connection, "payout", 1)
            assert forget(tx.connection, "payout", 1)
            handled.append(message.json())

        for number in range(3):
            app.send("inbox", number)
            app.run(until_idle=True)
            assert app.dead_letters("claims").redrive().redriven == 1
            app.run(until_idle=True)
        app.pause("claims")
        app.resume("claims")
        app.send("claims", "purged")
        assert app.brokers.default.purge(app.brokers.channel("claims")) == 1
        app.brokers.default.delete(app.brokers.channel("claims"))
        assert handled == [0, 1, 2]


def test_all_works_where_the_publication_came_first(database):
    database.run(PUBLISH)
    do_everything(database.url)
    assert database.run(WITHOUT_IDENTITY) == []


def test_earlier_tables_get_an_identity_and_keep_their_version(earlier):
    do_everything(earlier.url)
    assert earlier.run(WITHOUT_IDENTITY) == []
    assert earlier.run("SELECT version FROM shunter.shunter_meta") == [1]


def test_with_create_off_earlier_tables_work_unchanged_and_the_cure_is_named(earlier, caplog):
    do_everything(earlier.url, create=False)
    assert earlier.run(WITHOUT_IDENTITY) == ["shunter_lengths", "shunter_meta"]
    assert '"shunter apply" once as the owner' in caplog.text


def test_a_role_that_does_not_own_earlier_tables_can_work(earlier):
    role = f"role_{uuid.uuid4().hex}"
    earlier.run(f"CREATE ROLE {role} IN ROLE pg_read_all_data, pg_write_all_data")
    try:
        do_everything(f"{earlier.url}?options=-crole%3D{role}")
    finally:
        earlier.run(f"DROP ROLE {role}")
    assert earlier.run(WITHOUT_IDENTITY) == ["shunter_lengths", "shunter_meta"]


def test_an_open_transaction_on_earlier_tables_holds_up_no_sender(earlier):
    earlier.connect().execute("SELECT * FROM shunter.shunter_lengths")
    with App(broker=earlier.url) as app:
        app.send_many("claims", [1, 2])
        assert app.status()["claims"].ready == 2

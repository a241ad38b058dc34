"""The last steps of a handler's transaction."""

import threading

import pytest

from shunter import Message, Transaction
from shunter.brokers.sql.transactions.postgres import PostgresTransaction
from tests.support.proxy import Proxy
from tests.support.waiting import eventually


@pytest.mark.parametrize("sql_url", ["postgres"], indirect=True)
@pytest.mark.parametrize(("lost", "expected"), [("the commit", [1, 1]), ("its answer", [1])])
def test_a_connection_cut_at_the_commit_pays_once(make_app, database, monkeypatch, lost, expected):
    commit, attempts = PostgresTransaction._commit, []

    def cut():
        eventually(lambda: database.run("TABLE payouts"))
        proxy.restore()
        proxy.cut()

    def commit_into_the_void(transaction):
        if attempts == [1] and lost == "the commit":
            proxy.cut()
        elif attempts == [1]:
            proxy.swallow(replies_only=True)
            threading.Thread(target=cut).start()
        commit(transaction)

    monkeypatch.setattr(PostgresTransaction, "_commit", commit_into_the_void)
    with Proxy(database.url) as proxy, make_app(proxy.url, claims={"backoff": "10ms"}, letters={}) as app:

        @app.handler("claims")
        def pay(message: Message, tx: Transaction):
            attempts.append(message.attempt)
            tx.connection.execute("INSERT INTO payouts VALUES (1)")
            tx.send("letters", "paid")

        app.send("claims", "")
        with app.start() as worker:
            eventually(lambda: worker.counts()["returned"] and database.run("TABLE payouts"))
        status = app.status()
    assert (attempts, database.run("TABLE payouts")) == (expected, [1])
    assert (status["letters"].ready, status["claims"].ready, status["claims"].dead) == (1, 0, 0)


def test_a_commit_frees_room_and_erases_a_body_only_with_its_last_holder(make_app, sql_url):
    app = make_app(sql_url, source={}, first={}, second={}, bounded={"max_length": 1})
    app.router("copy", source="source", rules=[{"to": ["first", "second"]}])
    seen = []

    def handle(body: str, tx: Transaction):
        seen.append(body)

    for channel in ("first", "second", "bounded"):
        app.handler(channel)(handle)
    app.send("source", "shared")
    for turn in ("first", "second"):
        app.send("bounded", "bounded")
        app.run(until_idle=True, only=["copy", "bounded", turn])
    assert sorted(seen) == ["bounded", "bounded", "shared", "shared"]
    with app.brokers.default.database.read() as session:
        assert not session.rows(
            "SELECT message FROM shunter_messages UNION SELECT message FROM shunter_shares"
        )
        assert session.value("SELECT sum(change) FROM shunter_lengths") == 0

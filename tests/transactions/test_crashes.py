"""Workers are killed, frozen and held up, and each payout is still made exactly once."""

import os
import random
import signal

import pytest

from shunter import App, Message, Transaction, once
from shunter.config.model import Channel
from shunter.dispatch.transaction import call_within
from shunter.errors import BrokerError
from shunter.parcels import new_parcels
from tests.support.proxy import Proxy
from tests.support.waiting import eventually

PRELUDE = """
import os, signal, time
from pathlib import Path
from shunter import App, Message, Transaction, once

app = App("shunter.yaml")

def note(text):
    with open("notes", "a") as notes:
        print(text, file=notes)

def pay(tx, claim):
    tx.connection.execute(f"INSERT INTO payouts VALUES ({claim})")
    tx.send("letters", claim)

def wait_for(name):
    while not Path(name).exists():
        time.sleep(0.01)
"""


@pytest.fixture
def service(project, database):
    """Write a service with these handlers, and return an App for looking on."""

    def write(handlers, lease="500ms"):
        settings = f"{{lease: {lease}, backoff: 10ms}}"
        channels = f"{{claims: {settings}, others: {settings}, letters: {{}}}}"
        project.write("shunter.yaml", f"broker: {database.url}\nchannels: {channels}\n")
        project.write("service.py", PRELUDE + handlers)
        app = project.app()
        app.apply()
        return app

    return write


def drain(project):
    done = project.run("run", "service:app", "--until-idle")
    assert done.returncode == 0, done.stderr


def test_ten_thousand_payouts_under_repeated_sigkill_are_each_paid_once(service, project, database):
    app = service("""
@app.handler("claims", concurrency=4)
def handler(message: Message, tx: Transaction):
    pay(tx, message.json())
""")
    app.send_many("claims", range(10_000))
    chance, kills = random.Random(1), 0

    def paid():
        return database.run("SELECT count(*) FROM payouts")[0]

    while (so_far := paid()) < 9000:
        worker, enough = project.start("run", "service:app"), so_far + chance.randrange(200, 800)
        eventually(lambda: paid() >= enough or worker.poll() is not None)  # noqa: B023
        worker.kill()
        assert worker.wait() == -signal.SIGKILL, project.log()
        kills += 1
    drain(project)
    assert kills >= 3
    assert database.run("SELECT claim FROM payouts ORDER BY claim") == list(range(10_000))
    assert sorted(message.json() for message in app.peek("letters")) == list(range(10_000))
    assert app.status()["claims"].dead == 0


def test_once_is_true_again_after_a_failure_and_after_a_kill(service, project, database):
    app = service("""
@app.handler("claims")
def handler(claim: bytes, tx: Transaction):
    first = once(tx.connection, "payout", 1)
    note(first)
    if first:
        pay(tx, 1)
    tries = len(Path("notes").read_text().split())
    if tries == 1:
        raise ValueError
    if tries == 2:
        os.kill(os.getpid(), signal.SIGKILL)
""")
    app.send("claims", "")
    assert project.run("run", "service:app", "--until-idle").returncode == -signal.SIGKILL
    drain(project)
    app.send("claims", "the duplicate")
    drain(project)
    assert project.lines("notes") == ["True", "True", "True", "False"]
    assert (database.run("SELECT * FROM payouts"), app.status()["letters"].ready) == ([1], 1)


def test_a_child_process_commits_its_own_transaction_or_dies_with_it(service, project, database):
    app = service("""
@app.handler("claims", pool="process", concurrency=2)
def handler(message: Message, tx: Transaction):
    pay(tx, message.json())
    if message.json() == 3 and not Path("notes").exists():
        note("dying")
        os._exit(1)
""")
    app.send_many("claims", range(6))
    drain(project)
    assert project.lines("notes") == ["dying"]
    assert database.run("SELECT claim FROM payouts ORDER BY claim") == list(range(6))
    assert app.status()["letters"].ready == 6


def test_a_worker_frozen_past_its_lease_rolls_back_and_its_locks_hold_up_nobody(service, project, database):
    # Frozen with SQLite's write lock, it would stop the second worker too. There it writes after the thaw.
    app = service(f"""
@app.handler("claims")
def handler(claim: bytes, tx: Transaction):
    if Path("notes").exists():
        return once(tx.connection, "payout", 1) and pay(tx, 2)
    if {not database.sqlite}:
        once(tx.connection, "payout", 1)
        pay(tx, 1)
    note("freezing")
    wait_for("thawed")
    note("thawed")
    pay(tx, 1)
""")
    app.send("claims", "")
    frozen = project.start("run", "service:app", "--until-idle")
    eventually(lambda: project.lines("notes"))
    with app.brokers.default.database.write():  # So that it does not freeze in the middle of a renewal.
        frozen.send_signal(signal.SIGSTOP)
        os.waitpid(frozen.pid, os.WUNTRACED)
    drain(project)
    project.write("thawed", "")
    frozen.send_signal(signal.SIGCONT)
    assert frozen.wait() == 0, project.log()
    assert project.lines("notes") == ["freezing", "thawed"]
    assert database.run("SELECT * FROM payouts") == [2]
    status = app.status()
    assert (status["letters"].ready, status["claims"].ready, status["claims"].dead) == (1, 0, 0)


def test_a_late_holder_neither_commits_nor_disturbs_the_new_one(database):
    def pay(tx, claim):
        tx.connection.execute(f"INSERT INTO payouts VALUES ({claim})")

    with App(broker=database.url, channels={"claims": {}}) as app:
        app.send("claims", "")
        brokers = app.brokers
        consumer = brokers.default.consume(Channel("claims", lease=0.001), lambda: None)
        _, [late], [current] = (eventually(lambda: consumer.receive(1)) for _ in range(3))
        consumer.close()

        def run_late():
            assert call_within(brokers, late, lambda tx: pay(tx, 1)) is False

        def run_current(tx):
            if database.sqlite:
                run_late()
            pay(tx, 2)
            if not database.sqlite:
                run_late()

        assert call_within(brokers, current, run_current) is True
    assert database.run("SELECT * FROM payouts") == [2]


@pytest.mark.parametrize("sql_url", ["sqlite"], indirect=True)
def test_a_sleeping_writer_costs_no_other_message_its_lease_or_an_attempt(service, project, database):
    app = service("""
@app.handler("claims")
def sleeper(message: Message, tx: Transaction):
    pay(tx, 0)
    note("asleep")
    wait_for("wake")

@app.handler("others", concurrency=4)
def other(message: Message, tx: Transaction):
    note(f"{message.json()} at attempt {message.attempt}, {message.lost} lost")
    wait_for("go")
    pay(tx, message.json())
""")
    app.send_many("others", [1, 2])
    workers = [project.start("run", "service:app")]
    eventually(lambda: len(project.lines("notes")) == 2)
    workers.append(project.start("run", "service:app"))
    app.send("claims", "")
    eventually(lambda: "asleep" in project.lines("notes"))
    project.write("go", "")
    channel = app.brokers.channel("letters")
    [refusal] = app.brokers.default.send(
        channel, new_parcels([""], 0), timeout=4 * 0.5
    ).values()  # Four leases.
    assert isinstance(refusal, BrokerError)
    assert "A handler's Transaction" in str(refusal)
    project.write("wake", "")
    eventually(lambda: app.status()["letters"].ready == 3)
    assert sorted(project.lines("notes")) == ["1 at attempt 1, 0 lost", "2 at attempt 1, 0 lost", "asleep"]
    assert sorted(database.run("SELECT * FROM payouts")) == [0, 1, 2]


@pytest.mark.parametrize("sql_url", ["postgres"], indirect=True)
def test_a_database_that_takes_no_more_connections_costs_no_attempt(database, postgres_server, caplog):
    name = database.run("SELECT current_database()")[0]

    def allow_connections(allowed):
        postgres_server.administer(f"ALTER DATABASE {name} ALLOW_CONNECTIONS {allowed}")

    attempts = []
    with App(broker=database.url, channels={"claims": {"max_attempts": 1}}) as app:

        @app.handler("claims")
        def handler(message: Message, tx: Transaction):
            attempts.append(message.attempt)
            allow_connections(len(attempts) > 1)
            try:
                tx.connection.execute("INSERT INTO payouts VALUES (1)")
            finally:
                allow_connections(True)

        app.send("claims", "")
        with app.start():
            eventually(lambda: len(attempts) == 2 and database.run("SELECT * FROM payouts"))
    assert attempts == [1, 1]
    assert "not currently accepting connections" in caplog.text


@pytest.mark.parametrize("sql_url", ["postgres"], indirect=True)
def test_a_silent_connection_costs_no_attempt_and_frees_its_locks_but_a_slow_statement_goes_on(
    database, monkeypatch
):
    monkeypatch.setattr("shunter.brokers.sql.transactions.silence.PATIENCE", 1.0)
    attempts = []
    with Proxy(database.url) as proxy, App(broker=proxy.url, channels={"claims": {"backoff": 0.01}}) as app:

        @app.handler("claims")
        def handler(message: Message, tx: Transaction):
            attempts.append(message.attempt)
            assert once(tx.connection, "payout", "1")
            if len(attempts) == 1:
                proxy.swallow_from(b"payouts")
            else:
                tx.connection.execute("SELECT pg_sleep(2.5)")
            tx.connection.execute("INSERT INTO payouts VALUES (1)")

        app.send("claims", "")
        with app.start(grace=0):
            eventually(lambda: database.run("SELECT * FROM payouts"))
    assert attempts == [1, 1]

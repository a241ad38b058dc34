"""A dependency that is down costs no message an attempt."""

import socket
import sqlite3
import threading
import urllib.request

import httpx
import psycopg
import pytest

from shunter import App, Message, Reject, Retry, Unavailable
from shunter.config import build
from shunter.dispatch.retry import after_exception
from shunter.message import Delivery
from shunter.outcomes import Outage, requeued
from tests.support.ports import free_port
from tests.support.waiting import eventually


@pytest.fixture
def closed_port():
    with socket.socket() as bound:  # It never listens, and nobody else can.
        bound.bind(("127.0.0.1", 0))
        yield bound.getsockname()[1]


def verdict(error, **settings):
    return after_exception(build.channel("kfz", settings), Delivery("1", b""), error)


def raised(call):
    try:
        call()
    except Exception as error:
        return error
    raise AssertionError("nothing was raised")


def wrapped(cause):
    error = RuntimeError("wrapped")
    error.__cause__ = cause
    return error


def test_real_clients_that_cannot_connect_are_an_outage(closed_port):
    url, direct = (
        f"http://127.0.0.1:{closed_port}",
        urllib.request.build_opener(urllib.request.ProxyHandler({})),
    )
    calls = [
        lambda: httpx.get(url, trust_env=False),
        lambda: direct.open(url),
        lambda: psycopg.connect(host="127.0.0.1", port=closed_port),
        lambda: App(broker=f"postgresql://127.0.0.1:{closed_port}/db").status(),
    ]
    assert [type(verdict(raised(call))) for call in calls] == [Outage] * len(calls)


@pytest.mark.parametrize(
    ("error", "settings", "is_outage"),
    [
        (TimeoutError(), {}, True),
        (wrapped(wrapped(httpx.ReadTimeout(""))), {}, True),
        (wrapped(ConnectionResetError()), {"backoff": 1}, True),
        (ConnectionError(), {"max_attempts": 5}, False),
        (ConnectionError(), {"max_attempts": "unlimited"}, False),
        (ConnectionError(), {"max_attempts": 1, "brake": 10}, True),
        (Unavailable("down"), {"max_attempts": 1}, True),
        (Unavailable("down", after="soon"), {}, False),
        (psycopg.errors.DiskFull(), {}, True),
        (sqlite3.OperationalError("database or disk is full"), {}, True),
        (sqlite3.OperationalError("no such table: claims"), {}, False),
        (FileNotFoundError(2, "no such file"), {}, False),
        (psycopg.errors.ProgramLimitExceeded(), {}, False),
        (Reject(ConnectionError()), {}, False),
    ],
)
def test_what_counts_as_an_outage(error, settings, is_outage):
    assert isinstance(verdict(error, **settings), Outage) == is_outage


def test_tries_grow_rarer_and_spend_attempts_only_after_a_day():
    channel, delivery, now, waits = build.channel("kfz", {}), Delivery("1", b""), 0.0, []
    while isinstance(outcome := after_exception(channel, delivery, ConnectionError()), Outage):
        delivery = requeued(delivery, outcome, now)
        now += outcome.after
        waits.append(outcome.after)
    assert (waits == sorted(waits), waits[0], waits[-1]) == (True, 1, 256)
    assert 86_400 <= now < 87_000
    for _ in range(4):
        delivery = requeued(delivery, outcome, now)
        outcome = after_exception(channel, delivery, ConnectionError())
    assert (outcome.reason, delivery.attempt) == ("failed", 5)


@pytest.mark.parametrize("error", [Unavailable("down"), ConnectionRefusedError()], ids=["raised", "default"])
@pytest.mark.parametrize(
    ("count", "settings"),
    [(1, {}), (9, {"brake": 10}), (300, {}), (5, {"fifo": True, "on_exhausted": "dead"})],
    ids=["one", "nine", "many", "fifo"],
)
def test_an_outage_spends_no_attempt_and_the_channel_drains_afterwards(make_app, count, settings, error):
    app, up, tried, handled = make_app(kfz={"backoff": "10ms", **settings}), threading.Event(), [], []

    @app.handler("kfz", concurrency=4)
    def handle(number: int, message: Message):
        if not up.is_set():
            tried.append(number)
            raise error
        handled.append((number, message.attempt))

    app.send_many("kfz", range(count))
    with app.start() as worker:
        eventually(lambda: len(tried) > 10)
        assert worker.pumps["kfz"].brake.on
        up.set()
        eventually(lambda: len(handled) == count)
    assert (handled if "fifo" in settings else sorted(handled)) == [(number, 1) for number in range(count)]


def test_a_fifo_group_sits_out_an_outage_on_every_broker(make_app, broker_url):
    app, tries = make_app(broker_url, kfz={"fifo": True, "on_exhausted": "dead", "max_attempts": 1}), []

    @app.handler("kfz")
    def handle(number: int):
        tries.append(number)
        if len(tries) < 3:
            raise Unavailable("down", after="10ms")

    app.send_many("kfz", range(2), group="g")
    with app.start() as worker:
        eventually(lambda: worker.counts()["done"] == 2)
    assert tries == [0, 0, 0, 1]


def test_messages_that_always_time_out_hold_up_no_others(make_app):
    app = make_app(kfz={})

    @app.handler("kfz")
    def handle(number: int):
        if number % 100 < 2:
            raise TimeoutError

    app.send_many("kfz", range(300))
    assert app.run(until_idle=True)["done"] == 294
    assert app.status()["kfz"].dead == 0


def test_a_bad_message_still_dies_after_it_met_an_outage(make_app):
    app, errors = make_app(kfz={"backoff": "10ms", "brake": 10}), [ConnectionError()]

    @app.handler("kfz")
    def handle(claim):
        raise errors.pop() if errors else ValueError

    app.send("kfz", 1)
    with app.start():
        eventually(lambda: app.status()["kfz"].dead)
    assert [each.attempts for each in app.dead_letters("kfz")] == [5]


DOWN = """
    from shunter import App, Unavailable
    app = App("shunter.yaml")

    @app.handler("kfz")
    def handle(claim):
        raise Unavailable("the bank is down")
    """


@pytest.mark.slow
@pytest.mark.parametrize("options", [(), ("--workers", "2")])
def test_until_idle_does_not_wait_and_says_what_it_left(project, options):
    project.write("shunter.yaml", "channels: [kfz]")
    project.write("team.py", DOWN)
    project.app().send_many("kfz", range(50))
    assert project.json("run", "team:app", "--until-idle", *options)["unavailable"] == {"kfz": 50}
    assert "50 left in kfz" in project.run("run", "team:app", "--until-idle", *options).stdout


@pytest.mark.slow
def test_health_and_doctor_name_the_outage(project):
    project.write("shunter.yaml", "channels: [kfz]\nalerts: {to: [log], down_after: 1s}")
    project.write("team.py", DOWN)
    app = project.app()
    app.send("kfz", 1)
    port = free_port()
    project.start("run", "team:app", "--metrics-port", port)
    [finding] = eventually(app.doctor)
    assert (finding.kind, "Unavailable in team.py" in finding.problem) == ("paused", True)

    def health():
        return httpx.get(f"http://127.0.0.1:{port}/health", trust_env=False)

    assert eventually(lambda: "a dependency is unavailable" in (answer := health()).text and answer).is_error


def test_endless_retry_is_a_finding_and_one_long_wait_is_not(make_app, rehearse):
    app = make_app(kfz={}, later={})

    def retry(after):
        raise Retry(after)

    app.handler("kfz")(lambda claim: retry("20m"))
    app.handler("later")(lambda claim: retry("1d"))
    rehearsal = rehearse(app)
    for name in ("kfz", "later"):
        app.send(name, 1)
    rehearsal.advance("50m")
    assert app.doctor() == []
    rehearsal.advance("20m")
    assert [(each.kind, each.channel) for each in app.doctor()] == [("keeps-failing", "kfz")]


def test_endless_retry_is_a_finding_where_the_broker_cannot_be_searched(rabbitmq_url, sqlite_url):
    with App(
        broker=rabbitmq_url, store=sqlite_url, channels=["kfz"], alerts={"to": ["log"], "stale_after": 1}
    ) as app:

        @app.handler("kfz")
        def handle(claim):
            raise Retry("100ms")

        app.send("kfz", 1)
        with app.start():
            assert eventually(lambda: [each for each in app.doctor() if each.kind == "keeps-failing"])

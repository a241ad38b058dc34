"""A ttl limits the wait for the first handler, and nothing else."""

import asyncio
import sqlite3
import threading
import time
from contextlib import closing

import pytest

from shunter import Retry, Transaction
from shunter.errors import InvalidMessage, MessageTooLarge
from shunter.message import Delivery
from shunter.outcomes import RELEASE, Requeue, requeued
from tests.support.waiting import eventually

HOUR = 3600


def run_twice(app, error):
    """The clock passes the ttl during the first call."""
    calls = []

    @app.handler("kfz")
    def handle(claim):
        calls.append(claim)
        if len(calls) == 1:
            app.brokers.clock = lambda: time.time() + 2 * HOUR
            raise error

    with app.start() as worker:
        eventually(lambda: worker.counts()["done"] or worker.counts()["dead"])
    return calls


@pytest.mark.parametrize("error", [ValueError(), Retry(after="10ms")], ids=["failure", "retry"])
@pytest.mark.parametrize("fifo", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_message_that_a_handler_has_started_on_outlives_both_ttls(make_app, broker_url, error, fifo):
    ordered = {"fifo": True, "on_exhausted": "dead"} if fifo else {}
    app = make_app(broker_url, kfz={"ttl": HOUR, "backoff": "10ms", **ordered})
    app.send("kfz", 1, ttl=HOUR)
    assert run_twice(app, error) == [1, 1]


@pytest.mark.parametrize(
    ("outcome", "swept"),
    [
        (Requeue(HOUR, "failed"), 0),
        (Requeue(HOUR, lost=0), 0),
        (None, 0),
        (RELEASE, 1),
        (Requeue(HOUR, note="left for another worker"), 1),
    ],
)
def test_the_sweep_takes_only_what_no_handler_has_started_on(make_app, sql_url, outcome, swept):
    app = make_app(sql_url, kfz={"lease": 1})
    app.send("kfz", 1, ttl="1ms")
    broker, channel = app.brokers.default, app.config.channels["kfz"]
    with closing(broker.consume(channel, lambda: None)) as consumer:
        [delivery] = consumer.receive(1)
        if outcome:
            consumer.settle({outcome: [delivery]})
    eventually(lambda: time.time() > delivery.expires_at + 0.01 and not app.status()["kfz"].leased)
    assert broker.sweep() == swept


def test_a_note_neither_ends_a_ttl_nor_starts_it_again():
    fresh, left = Delivery("", b"", channel="kfz", expires_at=1), Requeue(note="left for another worker")
    assert requeued(fresh, left, 0).has_expired(2)
    started = requeued(fresh, Requeue(lost=0), 0)
    for _ in range(40):
        started = requeued(started, left, 0)
    assert not started.has_expired(2)
    assert Delivery("", b"", failures=started.failures, channel="next", expires_at=1).has_expired(2)


def test_a_lost_lease_ends_the_ttl_even_when_its_count_is_cleared():
    lost = Delivery("", b"", channel="kfz", expires_at=1, lost=1)
    assert not lost.has_expired(2)
    assert not requeued(lost, Requeue(lost=0), 0).has_expired(2)


@pytest.mark.parametrize("delay", [3, "2s"])
def test_a_delay_that_uses_up_the_ttl_is_refused_however_it_is_sent(make_app, tmp_path, delay):
    app, labels = make_app(kfz={}, start={}), {"delay": delay, "ttl": 2}
    refusals = []

    def refused(send):
        with pytest.raises(InvalidMessage, match="expire before it is due") as refusal:
            send()
        refusals.append(refusal)

    @app.handler("start")
    def handle(claim, tx: Transaction):
        refused(lambda: tx.send("kfz", 1, **labels))
        refused(lambda: tx.send_many("kfz", [1], **labels))

    app.send("start", 1)
    app.run(until_idle=True)
    with closing(sqlite3.connect(tmp_path / "shunter.db")) as connection:
        for keys in (labels, {**labels, "connection": connection}):
            refused(lambda keys=keys: app.send("kfz", 1, **keys))
            refused(lambda keys=keys: app.send_many("kfz", [1], **keys))
    refused(lambda: asyncio.run(app.aio.send("kfz", 1, **labels)))
    refused(lambda: asyncio.run(app.aio.send_many("kfz", [1], **labels)))
    assert (len(refusals), app.status()["kfz"].delayed) == (8, 0)


@pytest.mark.parametrize("kind", ["sqlite", "postgres", "rabbitmq", "sqs"])
def test_the_channels_ttl_starts_when_the_delay_ends(make_app, request, kind):
    app = make_app(request.getfixturevalue(f"{kind}_url"), kfz={"ttl": HOUR})
    app.send("kfz", 1, delay=1)
    with app.receive("kfz", wait=60) as [message]:
        assert message.expires_at - message.timestamp > HOUR + 0.9


def hourly(app, count):
    """A generator that takes an hour for each body, by the app's clock."""
    now = [time.time()]
    app.brokers.clock = lambda: now[0]

    def bodies():
        for number in range(count):
            now[0] += HOUR
            yield number

    return now[0], bodies()


def test_each_message_is_stamped_when_it_is_taken_from_the_generator(make_app):
    app = make_app(kfz={})
    began, bodies = hourly(app, 3)
    app.send_many("kfz", bodies, ttl=60)
    times = [(round(each.timestamp - began), round(each.deadline - began)) for each in app.peek("kfz")]
    assert times == [(hours * HOUR, hours * HOUR + 60) for hours in (1, 2, 3)]


def test_in_a_transaction_the_ttl_starts_when_the_generator_ends(make_app, tmp_path):
    app = make_app(kfz={})
    app.apply()
    began, bodies = hourly(app, 2)
    with closing(sqlite3.connect(tmp_path / "shunter.db")) as connection, connection:
        app.send_many("kfz", bodies, ttl=60, connection=connection)
    assert [round(each.deadline - began) for each in app.peek("kfz")] == [2 * HOUR + 60] * 2


def test_a_message_with_a_ttl_is_sent_while_the_generator_waits(make_app):
    app, caller = make_app(kfz={}), threading.current_thread()

    def bodies():
        for number in range(3):
            assert threading.current_thread() is caller
            yield number
            eventually(lambda number=number: app.status()["kfz"].ready == number + 1)

    assert app.send_many("kfz", bodies(), ttl=HOUR) == [each.id for each in app.peek("kfz")]


def test_a_refusal_while_the_generator_waits_ends_the_send_and_lists_what_was_confirmed(make_app):
    app = make_app(kfz={"max_size": 5})

    def bodies():
        yield "fits"
        yield "too large"
        eventually(lambda: all(each.name != "shunter-send-many" for each in threading.enumerate()))
        yield "late"

    with pytest.raises(MessageTooLarge) as failure:
        app.send_many("kfz", bodies(), ttl=HOUR)
    assert [(each.id, each.body) for each in app.peek("kfz")] == [(*failure.value.confirmed, b"fits")]

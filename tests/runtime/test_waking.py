"""A worker hears of each message, with no help from its safety net."""

from contextlib import closing

import pytest

from shunter.runtime import worker
from shunter.runtime.quarantine import SUSPECT_AFTER
from tests.support.waiting import eventually


@pytest.fixture(autouse=True)
def no_safety_net(monkeypatch):
    monkeypatch.setattr(worker, "SAFETY_NET", 10_000)


def test_reading_goes_on_after_a_crash_suspect(make_app, rabbitmq_url):
    app, seen = make_app(rabbitmq_url, kfz={}), []
    app.handler("kfz", concurrency=4)(lambda claim: seen.append(claim))
    app.send("kfz", ["suspect"])
    channel = app.brokers.channel("kfz")
    for _ in range(SUSPECT_AFTER):
        with closing(app.brokers.of(channel).consume(channel, lambda: None)) as consumer:
            eventually(lambda: consumer.receive(1))
    with app.start() as running:
        eventually(lambda: running.counts()["done"] == 1 and running.pumps["kfz"].idle)
        app.send("kfz", ["next"])
        eventually(lambda: len(seen) == 2)
    assert seen == [["suspect"], ["next"]]

"""A command on a dead-letter queue reaches every letter, or says that it did not and exits 1."""

import time
from contextlib import closing
from types import SimpleNamespace

import pytest

from shunter import App
from shunter.brokers.sql.store import dead_counts
from shunter.brokers.sqs import dead
from shunter.deadletters import collector
from tests.deadletters.support import shunter
from tests.sqs.support import FAILED, KFZ, parcel


@pytest.fixture(autouse=True)
def short_polls(monkeypatch, tmp_path):
    monkeypatch.setattr(dead, "WAITS", (0,) * len(dead.WAITS))
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def run(sqs_url):
    return lambda *arguments, code=0: shunter("dead", *arguments, "--broker", sqs_url, code=code)


@pytest.fixture
def one_group(broker, boto, prefix):
    """A FIFO dead-letter queue as SQS fills it, with each letter still in its group."""
    url = boto.create_queue(QueueName=f"{prefix}dlq.fifo", Attributes={"FifoQueue": "true"})["QueueUrl"]
    for number in map(str, range(25)):
        boto.send_message(QueueUrl=url, MessageBody=number, MessageGroupId="g", MessageDeduplicationId=number)
    return "dlq.fifo"


@pytest.mark.parametrize(
    "command",
    [
        ["list"],
        ["list", "--json"],
        ["export"],
        ["show", "--json"],
        ["redrive", "--to", "akte", "--dry-run"],
        ["redrive", "--to", "akte", "--reason", "expired"],
        ["discard", "--yes", "--reason", "expired"],
    ],
    ids=" ".join,
)
def test_a_look_that_a_fifo_group_cuts_short_says_so(run, one_group, command):
    assert "incomplete: about 15 more" in run(*command, one_group, code=1)


def test_a_redrive_reaches_a_whole_fifo_group(run, one_group):
    assert "25 selected = 25 redriven" in run("redrive", one_group, "--to", "akte")


def test_a_store_shows_a_whole_fifo_group_in_order(sqs_url, sqlite_url, prefix, one_group):
    akte = {"fifo": True, "on_exhausted": "dead", "dead_letters": prefix + one_group, "collect": True}
    with App(broker=sqs_url, store=sqlite_url, channels={"akte": akte}) as app:
        early = app.dead_letters("akte")
        assert list(early) == []
        assert 'Run "shunter apply"' in early.notes[0]
        app.apply()
        letters = app.dead_letters("akte")
        assert ([letter.json() for letter in letters], letters.notes) == (list(range(25)), [])


def test_a_letter_that_was_named_and_found_is_a_whole_result(sqs_url, run, one_group):
    with App(broker=sqs_url) as app:
        ref = list(app.dead_letters(one_group))[3].ref
    assert "incomplete" in run("list", one_group, "--ref", ref, "--ref", "further-back", code=1)
    assert "1 selected = 1 redriven" in run("redrive", one_group, "--ref", ref, "--to", "akte")


def test_an_empty_poll_does_not_end_a_redrive(broker, run, sqs_server):
    broker.bury(KFZ, [parcel() for _ in range(5)], FAILED)
    with sqs_server.limited(empty_polls=100):
        assert "about 5 more" in run("redrive", "kfz", code=1)
    with sqs_server.limited(empty_polls=3):
        assert "5 selected = 5 redriven" in run("redrive", "kfz")


@pytest.mark.parametrize("stored", [False, True], ids=["queue", "store"])
def test_letters_that_another_reader_holds_are_not_taken_for_none(broker, sqs_url, sqlite_url, stored):
    broker.bury(KFZ, [parcel() for _ in range(5)], FAILED)
    app = App(broker=sqs_url, store=sqlite_url if stored else None, channels={"kfz": {}})
    with app, closing(broker.dead_queue(KFZ)) as other:
        other.take(2)
        balance = app.dead_letters("kfz").redrive()
    assert (balance.redriven, balance.ok) == (3, False)
    assert "about 2 more" in balance.stopped


def test_a_dead_letter_queue_that_is_hidden_from_us_is_not_taken_for_an_empty_one(broker, run, sqs_server):
    broker.bury(KFZ, [parcel()], FAILED)
    with sqs_server.limited(denied=[("GetQueueUrl", "-dead")]):
        said = run("list", "kfz", code=1)
    assert "sqs:GetQueueUrl" in said
    assert "No dead letters" not in said


def test_an_idle_collector_looks_rarely_and_still_finds_a_late_letter(
    broker, sqs_url, sqlite_url, sqs_server, monkeypatch
):
    clock = SimpleNamespace(now=time.monotonic())
    monkeypatch.setattr(collector, "time", SimpleNamespace(monotonic=lambda: clock.now))

    def minutes(count):
        before = sqs_server.requests()
        for _ in range(12 * count):
            clock.now += 5
            collector.collect(app.brokers, KFZ)
        return (sqs_server.requests() - before).total()

    with App(broker=sqs_url, store=sqlite_url, channels={"kfz": {}}) as app:
        minutes(5)
        assert minutes(10) <= 10
        broker.bury(KFZ, [parcel()], FAILED)
        minutes(2)
        assert dead_counts(app.brokers.store) == {"kfz": 1}

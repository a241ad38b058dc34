"""SQS under the real runtime: the bill, the crashes, and the way back from the dead letters."""

import re
import subprocess
import sys
import textwrap

import pytest

from shunter import App, Message, Reject
from shunter.brokers.sqs.api import MAX_BYTES
from shunter.brokers.sqs.codec import RESERVE
from shunter.errors import MessageTooLarge
from tests.sqs.support import dead_letters
from tests.support.waiting import eventually

ORDERED = {"fifo": True, "on_exhausted": "dead"}


@pytest.fixture
def app(sqs_url):
    with App(broker=sqs_url, accept_retention=True) as app:
        yield app


def test_a_thousand_messages_cost_close_to_the_fewest_requests(app, sqs_server):
    for name in "eingang", "kfz":
        app.channel(name)
    app.router("schaden", source="eingang", rules=[{"name": "alle", "to": "kfz"}])
    app.apply()
    seen = []

    def bill(work):
        before = sqs_server.requests()
        work()
        return (sqs_server.requests() - before).total()

    def route():
        app.run(until_idle=True)

    def handle():
        app.handler("kfz")(lambda number: seen.append(number))
        app.run(until_idle=True, only="kfz")

    assert bill(lambda: app.send_many("eingang", range(1000))) <= 100 * 1.1
    assert bill(route) <= 300 * 1.35
    assert bill(handle) <= 200 * 1.5
    assert sorted(seen) == list(range(1000))


def test_the_largest_message_survives_a_hop_its_death_and_a_redrive(app):
    app.channel("eingang")
    app.channel("kfz", max_attempts=1)
    app.router("schaden", source="eingang", rules=[{"name": "alle", "to": "kfz"}])
    headers, size = {f"h{number}": 'ä"' * 500 for number in range(15)}, MAX_BYTES - RESERVE - 22_500
    with pytest.raises(MessageTooLarge) as refusal:
        app.send("eingang", b"x" * size, headers=headers)
    taken, room = map(int, re.findall(r"\d{7}", str(refusal.value).replace(",", "")))
    size -= taken - room + 30  # Our record's times vary in length.
    id = app.send("eingang", b"x" * size, headers=headers)
    with pytest.raises(MessageTooLarge):
        app.send("eingang", b"x" * (size + 100), headers=headers)
    seen = []

    @app.handler("kfz")
    def fail_twice(message: Message):
        seen.append((message.id, len(message.body), dict(message.headers)))
        if len(seen) < 3:
            raise ValueError("🔥" * 100_000)

    for _ in range(2):
        app.run(until_idle=True)
        assert [letter.reason for letter in app.dead_letters("kfz")] == ["failed"]
        assert app.dead_letters("kfz").redrive().redriven == 1
    app.run(until_idle=True)
    assert seen == [(id, size, headers)] * 3


@pytest.mark.parametrize(("kind", "stored"), [({}, False), (ORDERED, True)], ids=["standard", "fifo-store"])
def test_a_foreign_message_that_fills_the_limit_can_be_redriven(
    sqs_url, sqlite_url, boto, url_of, kind, stored
):
    body, seen = "x" * (MAX_BYTES - len("nNumber5")), []
    attributes = {"n": {"DataType": "Number", "StringValue": "5"}}
    ids = {"MessageGroupId": "g", "MessageDeduplicationId": "d"} if kind else {}
    with App(broker=sqs_url, store=sqlite_url if stored else None, accept_retention=True) as app:
        app.channel("kfz", **kind)

        @app.handler("kfz")
        def reject_once(message: Message):
            seen.append((message.body == body.encode(), dict(message.headers), message.group))
            if len(seen) == 1:
                raise Reject("not yet")

        app.apply()
        url = url_of("kfz.fifo" if kind else "kfz")
        boto.send_message(QueueUrl=url, MessageBody=body, MessageAttributes=attributes, **ids)
        app.run(until_idle=True)
        assert app.dead_letters("kfz").redrive().redriven == 1
        app.run(until_idle=True)
    assert seen == [(True, {"n": "5"}, ids.get("MessageGroupId"))] * 2


def test_equal_bodies_and_an_immediate_redrive_all_arrive_on_fifo(app):
    app.channel("akte", **ORDERED)
    ids = app.send_many("akte", ["same", "same"], group="Müller 1")
    seen = []

    @app.handler("akte")
    def reject_the_first(message: Message):
        seen.append((message.id, message.group))
        if len(seen) == 1:
            raise Reject("not yet")

    app.run(until_idle=True)
    assert app.dead_letters("akte").redrive().redriven == 1
    app.run(until_idle=True)
    assert seen == [(id, "Müller 1") for id in [*ids, ids[0]]]


def test_a_fifo_group_keeps_its_order_while_its_head_fails(app):
    app.channel("akte", **ORDERED, backoff="10ms")
    app.send_many("akte", ["1", "2"], group="a")
    seen = []

    @app.handler("akte", concurrency=4)
    def fail_three_times(message: Message):
        seen.append((message.body, message.attempt))
        if len(seen) <= 3:
            raise ValueError

    app.run(until_idle=True)
    assert seen == [(b"1", 1), (b"1", 2), (b"1", 3), (b"1", 4), (b"2", 1)]


def test_a_router_acknowledges_only_the_copies_that_sqs_confirmed(app):
    for name in "eingang", "kfz":
        app.channel(name)
    app.router("schaden", source="eingang", rules=[{"name": "alle", "to": "kfz"}])
    app.send_many("eingang", range(10))
    api, refusals = app.brokers.default._api, []
    call = api.call

    def refuse_one_entry(action, **request):
        if action != "send_message_batch" or refusals or not request["QueueUrl"].name.endswith("kfz"):
            return call(action, **request)
        *taken, refused = request["Entries"]
        refusals.append({"Id": refused["Id"], "Code": "KmsDisabled", "SenderFault": True})
        return {**(call(action, **{**request, "Entries": taken}) if taken else {}), "Failed": refusals}

    api.call = refuse_one_entry
    app.run(until_idle=True)
    with app.receive("kfz", max=20) as messages:
        assert (len(refusals), sorted(message.json() for message in messages)) == (1, list(range(10)))


@pytest.mark.parametrize("kind", [{}, ORDERED], ids=["standard", "fifo"])
def test_a_message_that_kills_its_process_dies_alone(app, sqs_url, tmp_path, kind):
    app.channel("kfz", **kind)
    app.send_many("kfz", ["1", "poison", "2", "3"])
    program = f"""
        import os
        from shunter import App

        app = App(broker={sqs_url!r}, accept_retention=True)
        app.channel("kfz", lease=1, **{kind})

        @app.handler("kfz", concurrency=4)
        def handle(body: bytes):
            os._exit(7) if body == b"poison" else print(body.decode(), flush=True)

        app.run(until_idle=True)
    """
    handled = set()

    def survives():
        run = subprocess.run(
            [sys.executable, "-c", textwrap.dedent(program)], capture_output=True, cwd=tmp_path
        )
        handled.update(run.stdout.decode().replace("\n", ""))
        assert run.returncode in (0, 7), run.stderr.decode()
        return run.returncode == 0

    eventually(survives, timeout=200)
    letters = dead_letters(app.brokers.default, app.brokers.channel("kfz"))
    assert [(letter.body, letter.reason) for letter in letters] == [(b"poison", "crashed")]
    assert handled == set("123")


def test_a_foreign_dead_letter_queue_is_listed_and_redriven(sqs_server, boto, theirs):
    _, dead_name, url = theirs
    with App(broker=sqs_server.url) as app:
        assert [letter.body for letter in app.dead_letters(dead_name)] == [b"order"]
        assert app.dead_letters(dead_name).redrive().redriven == 1
    assert [message["Body"] for message in boto.receive_message(QueueUrl=url)["Messages"]] == ["order"]

"""The handlers of the program under test. Each writes its calls to the ledger."""

import asyncio
import os
import signal
import time
from functools import cache
from pathlib import Path

from shunter import Message, Reject, Retry, Transaction, Unavailable, once
from tests.faults import traffic
from tests.faults.ledger import Ledger

# While a file of one of these names is in the round's folder, that is the state of the handlers' dependency.
DEPENDENCY_DOWN, DEPENDENCY_HANGS = "dependency down", "dependency hangs"
_SAY_UNAVAILABLE = ("async", "batch", "ordered")  # The other handlers let a failure to connect escape.


@cache
def _round():
    """A handler's own process knows the round only by its environment."""
    folder = Path(os.environ["ROUND"])
    return folder, Ledger(folder).record


def register(app, plan, release):
    for channel in "plain", "pay", "receipts":
        app.handler(channel, concurrency=4, buffer=200)(_threaded(plan, channel))
    known = [*traffic.types("ordered", release), "relayed"]
    app.handler("ordered", type=known, concurrency=4, buffer=200)(_threaded(plan, "ordered"))
    for type in traffic.types("news", release):
        app.handler("news", type=type, concurrency=2)(_threaded(plan, "news"))
    app.handler("async", concurrency=200)(_as_task)
    app.handler("batch", batch=50)(_in_batches)
    app.handler("process", pool="process")(_in_a_process)


def register_other(app, plan):
    app.handler("other-subscriber")(_threaded(plan, "other-subscriber"))


def _threaded(plan, channel):
    placeholder = "?" if plan.brokers[0] == "sqlite" else "%s"

    def handle(message: Message):
        if channel == "ordered":
            _round()[1]("began", message.id, message.redrives)
        if channel != "plain":
            time.sleep(0.003)  # Long enough for a fault, or a follower, to find it at work.
        _work(channel, message)

    def handle_within(message: Message, tx: Transaction):
        handle(message)
        once(tx.connection, channel, message.id)  # A lock that the next attempt needs.
        statement = f"INSERT INTO effects (channel, id) VALUES ({placeholder}, {placeholder})"
        tx.connection.execute(statement, (channel, message.id))
        if channel == "pay":
            tx.send("receipts", message)

    return handle_within if plan.is_transactional(channel) else handle


async def _as_task(message: Message):
    await asyncio.sleep(0.1)
    # A suspect that hung through two kills in its trials could not be told from a culprit.
    while message.lost < 2 and (_round()[0] / DEPENDENCY_HANGS).exists():
        await asyncio.sleep(0.1)
    _work("async", message)


def _in_batches(messages: list[Message]):
    def failure_of(message):
        try:
            return _work("batch", message)
        except Exception as error:
            return error

    return list(map(failure_of, messages))


def _in_a_process(message: Message):
    _work("process", message)


def _work(channel, message):
    folder, record = _round()
    trait = traffic.trait_of(message.id)
    if trait == "poison":
        os.kill(os.getpid(), signal.SIGKILL)
    if (folder / DEPENDENCY_DOWN).exists():
        if channel in _SAY_UNAVAILABLE:
            raise Unavailable("the dependency is down")
        raise RuntimeError("a client library's own error") from ConnectionRefusedError()
    if trait in ("flaky", "hurried") and message.attempt == 1:
        raise RuntimeError("it works the second time")
    if trait == "hurried" and time.time() < message.timestamp + traffic.TTL:
        raise Retry(after=traffic.TTL)
    if trait == "rejected" and not message.redrives:
        record("rejected", channel, message.id)
        raise Reject("it works after a redrive")
    record("handled", channel, message.id, traffic.fingerprint(message), message.redrives, time.monotonic())

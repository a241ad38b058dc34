import asyncio
import threading
from decimal import Decimal
from types import MappingProxyType
from uuid import UUID

import pydantic
import pytest

from shunter import App
from shunter.errors import InvalidMessage, MessageTooLarge, UnknownChannel, UsageError
from tests.support.waiting import eventually


def test_building_an_app_touches_nothing(tmp_path, sqlite_url):
    app = App(broker=sqlite_url)
    app.channel("kfz")
    app.handler("kfz")(lambda claim: None)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("body", "sent"),
    [
        (b"\xff", b"\xff"),
        ("ä", b"\xc3\xa4"),
        (
            {"a": Decimal("1200.50"), "b": None, "NaN": 2**70},
            b'{"a":1200.50,"b":null,"NaN":1180591620717411303424}',
        ),
    ],
)
def test_bodies_are_encoded_as_promised(make_app, body, sent):
    app = make_app(kfz={})
    assert UUID(app.send("kfz", body)).version == 7
    assert [each.body for each in app.peek("kfz")] == [sent]


@pytest.mark.parametrize(
    "arguments",
    [
        {"body": {"a": [float("nan")]}},
        {"body": [2**70, float("-inf")]},
        {"body": Decimal("NaN")},
        {"body": object()},
        {"body": "\ud800"},
        {"headers": {"n": 1}},
        {"headers": {"Shunter-Trail": ""}},
        {"headers": {"n": "x" * 40_000}},
        {"group": 7},
        {"type": "x" * 256},
        {"delay": float("nan")},
        {"delay": float("inf")},
        {"ttl": "soon"},
    ],
)
def test_what_cannot_be_sent_faithfully_is_refused(make_app, arguments):
    app = make_app(kfz={})
    with pytest.raises(UsageError):
        app.send("kfz", **{"body": {}, **arguments})
    assert list(app.peek("kfz")) == []


def test_a_sender_needs_only_the_url_and_meets_the_declared_settings(make_app, sqlite_url):
    make_app(kfz={"types": ["schaden"]}).apply()
    with App(broker=sqlite_url) as portal:
        portal.send("kfz", {}, type="schaden")
        with pytest.raises(InvalidMessage, match="takes only the types schaden"):
            portal.send("kfz", {}, type="antrag")
        with pytest.raises(UnknownChannel, match='Did you mean "kfz"'):
            portal.send("kfs", {})


class Claim(pydantic.BaseModel):
    id: int


@pytest.mark.parametrize("body", ["ab", bytearray(b"ab"), MappingProxyType({"id": 1}), Claim(id=1)])
def test_send_many_does_not_take_one_body_apart(make_app, body):
    with pytest.raises(UsageError, match="For one body, call send"):
        make_app(kfz={}).send_many("kfz", body)


def test_a_failed_send_many_lists_what_was_confirmed(make_app):
    app = make_app(kfz={"max_size": 10})
    with pytest.raises(MessageTooLarge) as failure:
        app.send_many("kfz", ["a", "b" * 11, "c"])
    assert failure.value.confirmed == [each.id for each in app.peek("kfz")] != []


def test_receive_acknowledges_on_a_clean_exit_and_retries_on_an_exception(make_app, broker_url):
    app = make_app(broker_url, kfz={"backoff": "10ms"})
    app.send("kfz", 1)
    with pytest.raises(ZeroDivisionError), app.receive("kfz", wait=30) as messages:
        messages[0].json() / 0
    with app.receive("kfz", max=10, wait=30) as messages:
        assert [(each.json(), each.attempt) for each in messages] == [(1, 2)]
    with app.receive("kfz") as messages:
        assert messages == []


def test_part_of_a_received_batch_can_be_settled_early(make_app):
    app = make_app(kfz={})
    app.send_many("kfz", range(4))
    with app.receive("kfz", max=4) as messages:
        messages.reject(messages[:1], "no")
        messages.release(messages[1:2])
        messages.retry(messages[2:3], after="1h")
    status = app.status()["kfz"]
    assert (status.dead, status.ready, status.delayed, status.leased) == (1, 1, 1, 0)


def test_concurrent_async_sends_each_get_their_own_answer(make_app):
    app = make_app(kfz={"max_size": 3})

    async def main():
        results = await asyncio.gather(
            *(app.aio.send("kfz", n) for n in (1, 1000, 2)), return_exceptions=True
        )
        async with app.aio.receive("kfz", max=5) as messages:
            assert [each.id for each in messages] == [results[0], results[2]]
        assert isinstance(results[1], MessageTooLarge)
        assert [each async for each in app.aio.peek("kfz")] == []

    asyncio.run(main())


def test_the_worker_runs_inside_an_existing_loop(make_app):
    app, loops = make_app(kfz={"max_attempts": 1}), []

    @app.handler("kfz")
    async def handle(number: int):
        loops.append(asyncio.get_running_loop())
        1 / number

    async def main():
        await app.aio.send_many("kfz", [0, 1])
        assert await app.aio.run(until_idle=True) == {"done": 1, "dead": 1}
        assert await app.aio.dead_letters("kfz").where(reason="failed").count() == 1
        running = asyncio.create_task(app.aio.run())
        await app.aio.send("kfz", 2)
        await asyncio.to_thread(eventually, lambda: len(loops) == 3)
        running.cancel()
        await asyncio.wait([running])
        assert loops == [asyncio.get_running_loop()] * 3

    asyncio.run(main())
    assert not any(thread.name.startswith("shunter-pump") for thread in threading.enumerate())


def test_what_asyncio_hands_back_is_awaited_too(make_app):
    app = make_app(kfz={"max_attempts": 1})

    @app.handler("kfz")
    async def handle(number: int):
        1 / number

    async def main():
        async with app.aio.start() as worker:
            await app.aio.send("kfz", 0)
            await worker.wait(until_idle=True)
            await worker.close()
        pinned = await app.aio.dead_letters("kfz").pinned()
        assert [forecast.to async for forecast in await pinned.preview()] == ["kfz"]
        assert (await pinned.count(), await pinned.discard()) == (1, 1)

    asyncio.run(main())

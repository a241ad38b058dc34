"""Stops, cancellations, reloads and outages neither repeat finished work nor strand the rest."""

import asyncio
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from shunter import Message
from shunter.errors import BrokerError
from shunter.runtime.worker import Worker
from tests.support.waiting import eventually


def test_a_stop_without_grace_keeps_what_is_done_and_starts_nothing_more(make_app):
    app, go, stuck, started = make_app(kfz={}), threading.Event(), [], []

    @app.handler("kfz")
    def handle(number):
        started.append(number)
        if number == 500:
            stuck.append(threading.current_thread())
            worker.stop(at_once=True)
            go.wait()

    with app.start() as worker:
        app.send_many("kfz", range(1000))
        eventually(lambda: stuck)
    go.set()
    stuck[0].join()
    left = {each.json() for each in app.peek("kfz")}
    assert (left & set(started), left | set(started)) == ({500}, set(range(1000)))


@pytest.mark.skipif(sys.version_info < (3, 11), reason="Python 3.10 cannot tell who cancelled")
def test_a_program_that_cancels_every_task_spends_no_attempt(make_app):
    app = make_app(kfz={"max_attempts": 1})

    async def main():
        started = asyncio.Event()

        @app.handler("kfz")
        async def handle(claim):
            started.set()
            await asyncio.Event().wait()

        working = asyncio.ensure_future(app.aio.run(grace="10ms"))
        await started.wait()
        await app.aio.pause("kfz")
        return working  # asyncio.run cancels it, and the handler with it.

    app.send("kfz", {})
    asyncio.run(main())
    assert [each.attempt for each in app.peek("kfz")] == [1]


def test_a_task_that_is_cancelled_before_it_starts_is_replaced(make_app):
    app, cancelled = make_app(kfz={}), []

    @app.handler("kfz")
    async def handle(claim):
        pass

    def factory(loop, coroutine, **options):
        task = asyncio.Task(coroutine, loop=loop, **options)
        if not cancelled and "TaskPool" in coroutine.__qualname__:
            cancelled.append(task.cancel())
        return task

    async def main():
        asyncio.get_running_loop().set_task_factory(factory)
        return await asyncio.wait_for(app.aio.run(until_idle=True), 20)

    app.send("kfz", {})
    assert (asyncio.run(main())["done"], cancelled) == (1, [True])


def test_long_polls_and_a_worker_leave_the_loops_threads_to_others(make_app):
    app = make_app(kfz={}, other={})
    app.handler("other")(lambda claim: None)

    async def poll():
        async with app.aio.receive("kfz", wait="15s") as messages:
            return len(messages)

    async def main():
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(1))
        working, polls = asyncio.ensure_future(app.aio.run()), asyncio.gather(poll(), poll())
        for _ in range(5):
            await asyncio.wait_for(app.aio.status(), 10)
        await app.aio.send_many("kfz", range(2))
        assert await polls == [1, 1]
        working.cancel()

    app.apply()
    asyncio.run(main())


def test_a_worker_back_from_an_outage_does_not_take_what_it_is_still_running(make_app, sql_url, monkeypatch):
    # As if the renewal had not got through yet.
    monkeypatch.setattr(Worker, "_keep_leases", lambda self, broker: None)
    app, go, started = make_app(sql_url, kfz={"lease": "500ms"}), threading.Event(), []

    @app.handler("kfz", concurrency=4)
    def handle(message: Message):
        started.append(message.body)
        go.wait() if message.body == b"slow" else go.set()

    with app.start() as worker:
        app.send("kfz", "slow")
        eventually(lambda: started)
        app.pause("kfz")
        eventually(lambda: worker.pumps["kfz"].paused and app.status()["kfz"].ready == 1)
        app.send("kfz", "next")
        app.resume("kfz")
        eventually(lambda: worker.counts()["done"] == 2)
    assert sorted(started) == [b"next", b"slow"]


def test_a_stop_during_an_outage_starts_nothing_more(make_app, monkeypatch):
    app, go, stuck, started = make_app(kfz={}), threading.Event(), [], []

    def down(settlement):
        raise BrokerError("down")

    @app.handler("kfz")
    def handle(number):
        started.append(number)
        if number == 500:
            monkeypatch.setattr(worker.pumps["kfz"]._consumer, "settle", down)
            stuck.append(threading.current_thread())
            go.wait()

    with app.start(grace="10ms") as worker:
        app.send_many("kfz", range(1000))
        eventually(lambda: stuck)
    go.set()
    stuck[0].join()
    assert started[-1] == 500


def test_a_reload_does_not_hand_out_again_what_is_still_running(project):
    project.write("shunter.yaml", "channels: {kfz: {max_attempts: 3, lease: 2s}}")
    app, go, started = project.app(), threading.Event(), []

    @app.handler("kfz", concurrency=2)
    def handle(message: Message):
        started.append(message.body)
        if message.body == b"slow":
            go.wait()

    app.send("kfz", "slow")
    with app.start(watch=True, grace="10ms") as worker:
        eventually(lambda: started)
        project.write("shunter.yaml", "channels: {kfz: {max_attempts: 30, lease: 2s}}")
        eventually(lambda: any(pump.channel.max_attempts == 30 for pump in worker.pumps.values()))
        app.send("kfz", "next")
        eventually(lambda: b"next" in started)
        go.set()
        eventually(lambda: app.status()["kfz"].leased == 0)
    assert (started, app.status()["kfz"].ready) == ([b"slow", b"next"], 0)

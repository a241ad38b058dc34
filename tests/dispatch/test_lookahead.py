"""Handlers that share a channel, on a simulated clock and queue, so that time can be counted exactly."""

import heapq
import math
import threading
from itertools import count

import pytest

from shunter.dispatch import dispatcher, lookahead, pool
from shunter.message import Delivery
from shunter.outcomes import ACK, Requeue
from tests.support.waiting import eventually

TICK = 0.005


class SimulatedPool(pool.Pool):
    """One runner, whose calls take as many seconds as the message's body says."""

    def _hire(self, wanted):
        pass

    def advance(self, now):
        job, since = self._running.get(self, (None, now))
        while job is None or since + float(job[0].body) <= now:
            if job is not None:
                self._done.append(([(job[0], ACK)], float(job[0].body)))
                since += float(job[0].body)
            if (job := self._take()) is None:
                self._running.clear()
                return
        self._running[self] = job, since


class Simulation:
    def __init__(self, app, monkeypatch, types, round_delay):
        self.now, self.put_off, self.done_at = 0.0, 0, {}
        self._queue, self._numbers, self._round_delay = [], count(), round_delay
        monkeypatch.setattr(dispatcher, "ThreadPool", SimulatedPool)
        for module in (pool, lookahead):
            monkeypatch.setattr(module, "monotonic", lambda: self.now)
        for type in types:
            app.handler("kfz", type=type)(lambda claim: None)
        self._stage = dispatcher.Dispatcher(app.config.channels["kfz"], app.handlers, app.brokers, [], None)
        self._stage.start(lambda: None)

    def send(self, type, number, seconds):
        for _ in range(number):
            self._enqueue(Delivery("", str(seconds).encode(), type), self.now)

    def run_until_done(self, type, number):
        """Return how many seconds that took."""
        while len(self.done_at.get(type, ())) < number:
            assert self.now < 1000
            self._turn()
        return self.now

    def _enqueue(self, delivery, due):
        heapq.heappush(self._queue, (due, next(self._numbers), delivery))

    def _turn(self):
        self.now += TICK
        for each in self._stage._pools:
            each.advance(self.now)
        for outcome, deliveries in self._stage.finished().items():
            for delivery in deliveries:
                if isinstance(outcome, Requeue):
                    self.put_off += 1
                    self._enqueue(delivery, outcome.after and self.now + self._round_delay(outcome.after))
                else:
                    self.done_at.setdefault(delivery.type, []).append(self.now)
        room, batch = self._stage.room(), []
        while len(batch) < room and self._queue and self._queue[0][0] <= self.now:
            batch.append(heapq.heappop(self._queue)[2])
        if batch:
            self._stage.accept(batch)


@pytest.fixture(params=[float, math.ceil], ids=["exact delays", "delays in whole seconds"])
def simulate(request, make_app, monkeypatch):
    return lambda *types: Simulation(make_app(kfz={}), monkeypatch, types, request.param)


@pytest.mark.parametrize(("number", "seconds"), [(300, 0.02), (5000, 0.002), (40, 0.5), (10, 3)])
def test_a_handler_whose_type_never_comes_leaves_the_other_no_idle_time(simulate, number, seconds):
    simulation = simulate("busy", "never")
    simulation.send("busy", number, seconds)
    assert simulation.run_until_done("busy", number) < 1.03 * number * seconds
    assert simulation.put_off < 10 * number


def test_a_kind_that_comes_now_and_then_leaves_the_other_no_idle_time(simulate):
    simulation = simulate("busy", "rare")
    simulation.send("rare", 1, 0.01)
    simulation.send("busy", 300, 0.02)
    assert simulation.run_until_done("busy", 300) < 1.1 * 300 * 0.02


@pytest.mark.parametrize("seconds", [0.02, 0.5, 100])
def test_a_quick_kind_gets_past_a_backlog_of_a_slow_one(simulate, seconds):
    simulation = simulate("slow", "quick")
    simulation.send("slow", 5000, seconds)
    simulation.send("quick", 100, 0.001)
    assert simulation.run_until_done("quick", 100) < 3


@pytest.mark.slow
def test_a_kind_that_was_never_seen_gets_past_a_stuck_one_on_every_broker(make_app, broker_url):
    app, go, quick = make_app(broker_url, kfz={"max_attempts": 1}), threading.Event(), []
    app.handler("kfz", type="slow")(lambda number: go.wait())
    app.handler("kfz", type="quick")(lambda number: quick.append(number))
    app.send_many("kfz", range(100), type="slow")
    app.send("kfz", 0, type="quick")
    with app.start() as worker:
        eventually(lambda: quick)
        go.set()
        eventually(lambda: worker.counts()["done"] == 101)

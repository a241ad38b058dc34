"""Reading a queue.

The broker counts every message that it takes back, whatever the reason, and that count is our count
of lost leases. So a message is given back by publishing a copy and then acknowledging the original.
"""

from __future__ import annotations

import heapq
import logging
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial

from msgspec import Struct
from msgspec.structs import replace

from shunter.brokers.admission import missing_queue
from shunter.brokers.port import Consumer, Stats
from shunter.brokers.rabbitmq import codec
from shunter.brokers.rabbitmq.driver import UNREADABLE
from shunter.brokers.rabbitmq.feed import Arrival, Feed
from shunter.brokers.rabbitmq.link import Declined, Link
from shunter.brokers.rabbitmq.sender import Errors, Sender, raise_first
from shunter.brokers.rabbitmq.topology import Topology, queue_of
from shunter.config.model import Channel
from shunter.errors import BrokerError, ShunterError
from shunter.message import Delivery
from shunter.outcomes import Ack, Dead, Forward, Outcome, Requeue, Settlement, requeued, unknown_outcome

UNASKED = 1.0  # How long fetched messages wait for somebody to ask.
LONGEST_HOLD = 300.0  # Well inside the broker's `consumer_timeout`.
_LIVELY = 0.02  # So soon after a message, asking the broker about more would only delay the next.

log = logging.getLogger("shunter.rabbitmq")


class Lease(Struct, gc=False):
    """Valid while it is what its feed holds under its tag."""

    tag: int
    since: float
    entered: float | None = None
    settled_early: bool = False  # By a call that then failed, and may be repeated.
    overran: bool = False


class Parked(Struct, order=True):
    """A message that waits for its retry here, unacknowledged, for want of a wait queue."""

    due: float
    tag: int
    awaited: bool
    delivery: Delivery


class RabbitConsumer(Consumer):
    def __init__(
        self, link: Link, topology: Topology, sender: Sender, channel: Channel, on_ready: Callable[[], None]
    ) -> None:
        self.channel = channel
        self.closed = False
        self._link = link
        self._topology = topology
        self._sender = sender
        self._on_ready = on_ready
        self._feed: Feed | None = None
        self._parked: list[Parked] = []  # A heap.
        self._turn = threading.RLock()  # Between the caller and the thread that gives back.
        self._asked = 0.0
        self._watched: Feed | None = None
        self._resting = True
        self._lively_until = 0.0
        self._caught_up = False  # Since the last `receive`.

    def receive(self, limit: int) -> list[Delivery]:
        with self._turn:
            if self.closed:
                return []
            now = self._asked = time.time()
            if self._parked and any(now - it.delivery.token.since > LONGEST_HOLD for it in self._parked):
                self.rest()
            self._resting = self._caught_up = False
            try:
                feed = self._open()
                demand = len(feed.held) + limit
                batch = self._due(feed, limit, now) if self._parked else []
                batch += self._accept(feed, feed.take(limit - len(batch)), now)
                try:
                    self._follow(feed, demand, len(batch) == limit)
                except BrokerError:
                    feed.session.close()
                    raise
            except Declined as error:
                if error.no_such_queue:
                    raise missing_queue(self.channel.name) from error
                raise
            if batch:
                self._lively_until = time.monotonic() + _LIVELY
            if len(batch) < limit and feed.arrived:
                self._on_ready()
            return batch

    def fetching(self) -> bool:
        with self._turn:
            feed = self._feed
            if feed is None or not feed.session.alive or self._resting:
                return False
            if time.monotonic() < self._lively_until:
                return True
            if not (feed.arrived or self._caught_up):
                try:
                    self._caught_up = not self._expects_more(feed)
                except BrokerError:
                    return True  # So that the caller meets the error in `receive`.
            return bool(feed.arrived) or not self._caught_up

    def settle(self, settlement: Settlement) -> list[Delivery]:
        actions = {outcome: self._action(outcome) for outcome in settlement}  # Before any is carried out.
        with self._turn:
            feed = self._feed
            held = feed.held if feed is not None and feed.session.alive else {}
            lost: list[Delivery] = []
            attempted: list[Delivery] = []
            try:
                # Plain acknowledgements first: they need not wait for a broker that takes no messages.
                for outcome in sorted(settlement, key=lambda it: isinstance(it, Requeue | Dead)):
                    deliveries = settlement[outcome]
                    ours = [it for it in deliveries if held.get(it.token.tag) is it.token]
                    if len(ours) < len(deliveries):
                        lost += [it for it in deliveries if held.get(it.token.tag) is not it.token]
                    if feed and ours:
                        attempted += ours
                        actions[outcome](feed, ours)
            except BrokerError:
                for delivery in attempted:
                    delivery.token.settled_early = held.get(delivery.token.tag) is not delivery.token
                raise
            return [delivery for delivery in lost if not delivery.token.settled_early]

    def overran(self, delivery: Delivery) -> bool:
        overran: bool = delivery.token.overran
        delivery.token.overran = False
        return overran

    def extend(self, deliveries: Sequence[Delivery]) -> None:
        """A delivery is held for as long as its session lives."""

    def rest(self) -> None:
        with self._turn:
            self._resting = True
            feed = self._feed
            if feed is not None and feed.session.alive:
                self._give_back(feed)

    def close(self) -> None:
        with self._turn:
            self.closed = True
            with suppress(ShunterError):  # The broker then takes them back itself.
                self.rest()
            if self._feed is not None:
                self._feed.close()

    def holdings(self) -> tuple[Stats, bool]:
        """What the broker does not count because it is here, and whether any of it is awaited."""
        feed, parked = self._feed, list(self._parked)
        if feed is None or not feed.session.alive:
            return Stats(), False
        now = time.time()
        waiting = [it for it in parked if it.due > now]
        ready = len(feed.arrived) + len(parked) - len(waiting)
        stats = Stats(ready, max(len(feed.held) - len(parked), 0), len(waiting))
        return stats, bool(stats.ready or stats.leased or any(it.awaited for it in waiting))

    def _open(self) -> Feed:
        if self._feed is None or not self._feed.session.alive:
            self._parked = []
            session = self._link.open()
            feed = self._feed = Feed(session, queue_of(self.channel), self.channel.max_size, self._on_change)
            session.on_end = lambda failure: self._on_end(feed, failure)
        return self._feed

    def _follow(self, feed: Feed, demand: int, satisfied: bool) -> None:
        if not self._crowded(feed):
            feed.follow(demand, satisfied)

    def _crowded(self, feed: Feed) -> bool:
        """Whether so much is parked that no more must be fetched."""
        crowded = len(self._parked) >= 10_000 or sum(len(it.delivery.body) for it in self._parked) > 2**25
        if crowded:
            feed.unsubscribe()
        return crowded

    def _expects_more(self, feed: Feed) -> bool:
        return feed.prefetch > 0 and feed.may_have_more()

    def _accept(self, feed: Feed, arrivals: list[Arrival], now: float) -> list[Delivery]:
        """The arrivals that are fit to hand out. The others are parked, renewed or buried."""
        batch, worn, unreadable = [], [], []
        channel, held = self.channel, feed.held
        for method, properties, body in arrivals:
            lease = held[method.delivery_tag] = Lease(method.delivery_tag, now)
            returns = codec.returns(method, properties)
            delivery, state = codec.decode(
                channel, properties, body, now, lease, 1 if returns is None else returns
            )
            lease.entered = delivery.timestamp if state.entered is None else state.entered
            if properties.headers and UNREADABLE in properties.headers:
                unreadable.append(delivery)
            elif returns != 0 and self._needs_renewal(returns):
                worn.append(delivery)
            elif state.due is not None and state.due > now:
                self._park(feed, delivery, state.due, awaited=state.due - now <= channel.max_backoff)
            else:
                batch.append(delivery)
        try:
            if unreadable:
                detail = "Its headers nest too deeply to be read, so only its body is kept."
                self._bury(feed, unreadable, Dead("invalid", "unreadable headers", detail))
            if worn:
                errors = self._sender.put_back(channel, [(it, it.token.entered, None) for it in worn])
                self._acknowledge(feed, _stored(worn, errors))
                batch += [worn[index] for index in errors]
        except BrokerError:
            feed.session.close()
            raise
        return batch

    def _needs_renewal(self, returns: int | None) -> bool:
        """Others' queues may not count, or may drop at some count. A fresh copy carries it in our header."""
        return returns is None or bool(self.channel.queue) or not self._topology.create

    def _action(self, outcome: Outcome) -> Callable[[Feed, list[Delivery]], None]:
        match outcome:
            case Ack():
                return self._acknowledge
            case Requeue():
                return partial(self._requeue, outcome=outcome)
            case Dead():
                return partial(self._bury, outcome=outcome)
            case Forward():
                raise TypeError("RabbitMQ cannot forward in one step. Send the copies, then acknowledge.")
            case _:
                return unknown_outcome(outcome)

    def _acknowledge(self, feed: Feed, deliveries: list[Delivery]) -> None:
        feed.acknowledge([delivery.token.tag for delivery in deliveries])

    def _bury(self, feed: Feed, deliveries: list[Delivery], outcome: Dead) -> None:
        errors = self._sender.bury(self.channel, deliveries, outcome)
        self._acknowledge(feed, _stored(deliveries, errors))
        raise_first(errors, f'store a dead letter of "{self.channel.name}"')

    def _requeue(self, feed: Feed, deliveries: list[Delivery], outcome: Requeue) -> None:
        now = time.time()
        successors = [requeued(delivery, outcome, now) for delivery in deliveries]
        if self._topology.create or not outcome.after:
            copies = [(it, it.token.entered, None) for it in successors]
            errors = self._sender.put_back(self.channel, copies, outcome.after, outcome.awaited)
            self._acknowledge(feed, _stored(deliveries, errors))
            if any(isinstance(error, BrokerError) for error in errors.values()):
                raise_first(errors, f'put a message back into "{self.channel.name}"')
            successors = [successors[index] for index in errors]
        for successor in successors:
            self._park(feed, successor, now + outcome.after, outcome.awaited)

    def _park(self, feed: Feed, delivery: Delivery, due: float, awaited: bool) -> None:
        lease = feed.held[delivery.token.tag] = replace(delivery.token)
        heapq.heappush(self._parked, Parked(due, lease.tag, awaited, replace(delivery, token=lease)))
        feed.later(min(due, lease.since + LONGEST_HOLD) - time.time() + 0.002, self._on_change)

    def _due(self, feed: Feed, limit: int, now: float) -> list[Delivery]:
        batch: list[Delivery] = []
        while self._parked and self._parked[0].due <= now and len(batch) < limit:
            batch.append(heapq.heappop(self._parked).delivery)
        return batch

    def _give_back(self, feed: Feed) -> None:
        feed.unsubscribe()
        now = time.time()
        while feed.arrived:
            for delivery in self._accept(feed, feed.take(len(feed.arrived)), now):
                heapq.heappush(self._parked, Parked(now, delivery.token.tag, True, delivery))
        if not (parked := sorted(self._parked)):
            return
        copies = [(it.delivery, it.delivery.token.entered, it.due if it.due > now else None) for it in parked]
        errors = self._sender.put_back(self.channel, copies)
        self._acknowledge(feed, _stored([it.delivery for it in parked], errors))
        self._parked = [parked[index] for index in sorted(errors)]
        raise_first(errors, f'put a message back into "{self.channel.name}"')

    def _on_change(self) -> None:
        self._on_ready()
        if (feed := self._feed) is not None and self._watched is not feed:
            self._watched = feed
            feed.later(UNASKED, self._look_for_unasked)

    def _look_for_unasked(self) -> None:
        self._watched = None
        if not self.holdings()[0].ready:
            return
        if time.time() - self._asked < UNASKED:
            self._on_change()
        else:  # It takes confirms, which this thread must not wait for.
            threading.Thread(target=self._rest_if_unasked, name="shunter-amqp-rest", daemon=True).start()

    def _rest_if_unasked(self) -> None:
        with self._turn:
            if time.time() - self._asked >= UNASKED:
                with suppress(ShunterError):  # They stay here, and the next `receive` hands them out.
                    self.rest()
                self._on_ready()

    def _on_end(self, feed: Feed, failure: BrokerError) -> None:
        name = self.channel.name
        timed_out = isinstance(failure, Declined) and "timed out" in str(failure)
        if (timed_out or feed.cancelled_by_broker) and (leases := list(feed.held.values())):
            for lease in leases:  # The others only share the session with the oldest.
                lease.overran = lease.since == leases[0].since
        if timed_out:
            log.warning(
                'A message of "%s" was held for longer than RabbitMQ\'s "consumer_timeout", and was taken '
                "back. Raise that limit, or shorten the handler. %s",
                *(name, failure),
            )
        elif feed.cancelled_by_broker:
            log.warning(
                'RabbitMQ stopped our reading of "%s": it was deleted, or "consumer_timeout" passed.', name
            )
        if not self._resting:
            self._on_ready()


def _stored(deliveries: list[Delivery], errors: Errors) -> list[Delivery]:
    return [delivery for index, delivery in enumerate(deliveries) if index not in errors]
